"""The RoPE scaling for a target length, where the recipe names no factor."""

import math
from typing import Any

from linearard_dist.config.schema import Rope
from linearard_dist.errors import InputError
from linearard_dist.models import rope

SPARE_RANGE = 2  # scaled no further than the target, a model is blind to the start of a text of that length
# Waves that turn fewer times than the first within the native length are slowed in full, and those that turn more
# often than the second not at all. `llama3` scaling says that in a way that the most runtimes read alike.
TURNS = (3, 19)
WARMING = 0.065  # of the temperature, per e-fold of length. YaRN's 0.1 costs short text, and less costs long text


def choose_scaling(wanted: Rope, base: Any) -> Rope:
    """A type that the recipe names, or that the base is scaled with already, is stretched just to the target."""
    native, target = wanted.native_length or rope.native_length(base), wanted.target_length
    if target is None or target <= native:
        raise InputError(
            f"rope.target_length: the model takes {native:,} tokens already: ask for more, "
            "or set rope.native_length if its config overstates that"
        )
    stretch, given = target / native, wanted.model_dump(exclude_unset=True)
    parameters = getattr(base, "rope_parameters", None) or {}
    if "type" in given or wanted.own_keys:
        return Rope(**{"factor": stretch} | given)
    if parameters.get("rope_type") in rope.COMPOSABLE:
        return Rope(**{"type": parameters["rope_type"], "factor": stretch} | given)
    chosen = {
        "type": "llama3",
        "factor": SPARE_RANGE * stretch,
        "low_freq_factor": TURNS[0],
        "high_freq_factor": TURNS[1],
        "temperature": round(1 + WARMING * math.log(stretch), 2) if rope.rotates_whole_heads(base) else 1,
    }
    return Rope(**chosen | given)
