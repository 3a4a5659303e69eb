"""Lists the RoPE scalings that suit a request: their type, factor, cut-offs and attention temperature.

The first is the default. Calibration measures them all on the model.
"""

import itertools
import math
from typing import Any, NamedTuple

from linearard_dist.config.reader import validate_section
from linearard_dist.config.rope import ROPE_KEYS, Rope
from linearard_dist.extend.request import Request
from linearard_dist.models import rope, runtimes
from linearard_dist.models.spec import read_architecture

# The factor, over the stretch from the native to the target length. Scaled no further than the target, most models
# cannot attend to the start of a text of that length, but each bit more costs short text. A larger base frequency
# scales only the lowest frequency in full, so it needs more. The other types have no range to spare.
SPARE_RANGES = dict.fromkeys(("llama3", "yarn", "longrope"), (1.25, 1, 1.5, 2)) | {"base": (4, 2, 6, 8)}
# Frequencies with fewer rotations than the first in the native length are scaled in full, and those with more than the
# second not at all. YaRN keeps its own, since llama.cpp reads no others.
CUT_OFFS = ((1, 32), (3, 19))
# A further candidate leaves only the wavelengths below this many tokens unscaled. Its gentler ramp costs more KL, but
# some models then keep far more of their skill among look-alike lines.
UNSCALED_WAVELENGTH = 64
# The temperature is 1 + this × ln(stretch). YaRN has 0.1.
TEMPERATURE_COEFFICIENTS = (0.065, 0.03, 0.1)
# With one of these keys, the user has chosen the temperature, and the rule adds none.
TEMPERATURE_KEYS = {"attention_factor", "mscale", "mscale_all_dim"}


class Shape(NamedTuple):
    """What sets a scaling's frequencies, where the user's keys leave that open."""

    type: str
    spare_range: float
    cut_offs: tuple[float, float]


class Scalings:
    """The scalings for a request. Each keeps every key that the request sets.

    Args:
        request: the user's keys, after `with_true_lengths`.
        base: the base model's config.
    """

    def __init__(self, request: Request, base: Any) -> None:
        wanted = request.rope
        self._wanted = wanted
        self._base = base
        self._can_fold_temperature = read_architecture(request, base).can_fold_temperature
        self._base_type = rope.parameters_of(base).get("rope_type")
        self._is_written_out = not request.has_auto_stages and bool(wanted.type or wanted.own_keys)
        self._native = wanted.native_length or rope.native_length(base)
        stretch = int(wanted.target_length) / self._native if wanted.target_length else wanted.factor
        assert stretch is not None
        self._stretch = stretch

    def default(self) -> Rope:
        """The scaling that is used unless a measurement favours another."""
        if self._is_written_out:  # like the stages beside it, it takes the schema's defaults
            return self._with_user_keys({"factor": self._stretch})
        return self.build(self.shapes()[0])

    def shapes(self) -> list[Shape]:
        """Every shape that is worth measuring, the default first. Some may give the same scaling."""
        return [
            Shape(rope_type, spare_range, cut_offs)
            for rope_type in self._types()
            for spare_range, cut_offs in itertools.product(SPARE_RANGES.get(rope_type, (1,)), CUT_OFFS)
        ]

    def widened(self, shape: Shape) -> Shape:
        """Return this shape with the wide ramp. For a type without cut-offs, both give the same scaling."""
        low, high = CUT_OFFS[0]
        return shape._replace(cut_offs=(low, max(high, self._native // UNSCALED_WAVELENGTH)))

    def build(self, shape: Shape, temperature_coefficient: float = TEMPERATURE_COEFFICIENTS[0]) -> Rope:
        """Return the scaling with this shape and temperature."""
        factor = self._wanted.factor or shape.spare_range * self._stretch
        chosen: dict[str, Any] = {"type": shape.type, "factor": factor}
        is_scaled = self._base_type in rope.COMPOSABLE  # then the factors multiply, and the base's other keys stay

        attention_factor = 1.0  # the part of the temperature that runtimes apply from the config
        if shape.type == "llama3" and not is_scaled:
            chosen["low_freq_factor"], chosen["high_freq_factor"] = self._fitting(shape.cut_offs)
        elif shape.type == "yarn":
            attention_factor = self._yarn_attention_factor(factor)
        elif shape.type == "longrope" and is_scaled:
            attention_factor = self._longrope_attention_factor(factor)
            chosen["short_factor"] = chosen["long_factor"] = self._llama3_scale_factors(factor, shape.cut_offs)
        elif shape.type == "longrope":
            attention_factor = math.sqrt(1 + math.log(self._stretch) / math.log(self._native))  # Phi-3's own formula
            factors = self._wanted.long_factor or self._llama3_scale_factors(factor, shape.cut_offs)
            chosen |= {"short_factor": factors, "long_factor": factors, "attention_factor": attention_factor}

        if self._can_fold_temperature and TEMPERATURE_KEYS.isdisjoint(self._wanted.own_keys):
            temperature = round(1 + temperature_coefficient * math.log(self._stretch), 2)
            chosen["temperature"] = round(temperature / attention_factor, 4)
        return self._with_user_keys(chosen)

    def _with_user_keys(self, chosen: dict[str, Any]) -> Rope:
        return validate_section("rope", Rope, chosen | self._wanted.model_dump(exclude_none=True))

    def _types(self) -> list[str]:
        wanted = self._wanted
        if wanted.type:
            return [wanted.type]
        if self._base_type in rope.COMPOSABLE:
            return [self._base_type]
        if wanted.own_keys:
            return [max(ROPE_KEYS, key=lambda rope_type: len(wanted.own_keys.keys() & ROPE_KEYS[rope_type]))]
        return runtimes.portable_types(self._base)

    def _fitting(self, cut_offs: tuple[float, float]) -> tuple[float, float]:
        """The cut-offs, or the default ones if they would cross the one that the user has set."""
        low = self._wanted.low_freq_factor or cut_offs[0]
        high = self._wanted.high_freq_factor or cut_offs[1]
        return cut_offs if low < high else CUT_OFFS[0]

    def _yarn_attention_factor(self, factor: float) -> float:
        """By how much YaRN's own attention factor grows when the base is scaled by `factor`."""
        existing = rope.parameters_of(self._base)
        if existing.get("attention_factor"):
            return 1
        before = existing["factor"] if self._base_type == "yarn" else 1
        return (1 + 0.1 * math.log(before * factor)) / (1 + 0.1 * math.log(before))

    def _longrope_attention_factor(self, factor: float) -> float:
        """By how much the attention factor of a `longrope` base grows when it is scaled further."""
        existing = rope.parameters_of(self._base)
        if existing.get("attention_factor"):
            return 1
        original = existing["original_max_position_embeddings"]
        before = existing.get("factor") or self._native / original
        after = before * (factor if existing.get("factor") else self._stretch)
        return math.sqrt(math.log(original * after) / math.log(original * before))

    def _llama3_scale_factors(self, factor: float, cut_offs: tuple[float, float]) -> list[float]:
        """By how much each frequency is divided, once `llama3` scaling has come on top of any `longrope`."""
        parameters = rope.parameters_of(self._base)
        rotary_dim = rope.rotary_dim(self._base)
        existing = parameters.get("long_factor") or [1] * (rotary_dim // 2)
        low, high = cut_offs
        factors = []
        for index, before in enumerate(existing):
            rotations = self._native / math.tau / parameters["rope_theta"] ** (2 * index / rotary_dim) / before
            unscaled_share = min(max((rotations - low) / (high - low), 0), 1)
            factors.append(round(before / (unscaled_share + (1 - unscaled_share) / factor), 6))
        return factors
