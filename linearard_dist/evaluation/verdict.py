"""Whether training helped, from differences on the same windows and prompts before and after."""

import math
from typing import Any, NamedTuple

from linearard_dist.evaluation import statistics

WORKING_RETRIEVAL = 50
KEPT_ACCURACY = 97
HARM_ADVICE = (
    "Try a lower lr or a longer warmup, and rope.type=yarn. If the relation loss is in the hundreds, the model's "
    "logits are too sharp for it: set the stages' loss to {logit: 1}."
)
RETRIEVAL_ADVICE = "Try rope.type=yarn, a stage at the target length, and the skip and echo aids."


class Yardstick(NamedTuple):
    small: float  # a change below this is ignored
    large: float  # a change above this counts even if there are too few samples for its interval to exclude zero


_LOSS = Yardstick(math.log(1.01), math.log(1.2))
_SCORE = Yardstick(3, math.inf)


def _direction(gains: list[float], yardstick: Yardstick) -> int:
    estimate = statistics.mean(gains)
    gain, low, high = estimate["value"], estimate["low"], estimate["high"]
    if not math.isfinite(gain):
        return -1
    certain = (low is not None and high is not None and low * high > 0) or abs(gain) > yardstick.large
    return int(math.copysign(1, gain)) if certain and abs(gain) > yardstick.small else 0


def _changes(before: dict[str, Any], after: dict[str, Any]) -> list[tuple[int, str]]:
    pairs = list(zip(before["records"], after["records"], strict=True))

    def ends(*path: str) -> tuple[float, float]:
        old, new = before, after
        for key in path:
            old, new = old[key], new[key]
        return old["value"], new["value"]

    gains = [old["loss"] - new["loss"] for old, new in pairs if old["kind"] == "short"]
    found = [
        (
            _direction(gains, _LOSS),
            "short-text perplexity went from {:,.2f} to {:,.2f}".format(*ends("short", "perplexity")),
        )
    ]
    if gains := [old["losses"][-1] - new["losses"][-1] for old, new in pairs if old["kind"] == "long"]:
        text = "perplexity at the end of long text went from {:,.2f} to {:,.2f}".format(*ends("long", "tail"))
        found.append((_direction(gains, _LOSS), text))
    for length in after["retrieval"]:
        gains = [new["score"] - old["score"] for old, new in pairs if old.get("length") == int(length)]
        old_score, new_score = ends("retrieval", length, "all")
        text = f"retrieval at {int(length):,} tokens went from {old_score:.0f}% to {new_score:.0f}%"
        found.append((_direction(gains, _SCORE), text))
    return found


def _advice(trained: dict[str, Any], target: int, harmed: bool) -> list[str]:
    advice = [HARM_ADVICE] if harmed else []
    at_target = trained["retrieval"].get(str(target))
    if at_target is None and not trained["measures"]["needles"]:
        advice.append(
            f"Retrieval at the target length of {target:,} was not measured, and perplexity does not show whether it "
            f"works. On a GPU, run: linearard eval RUN lengths={target}"
        )
    elif at_target and "single" in at_target and (found := at_target["single"]["value"]) < WORKING_RETRIEVAL:
        advice.append(
            f"The model does not yet work at {target:,} tokens: it finds {found:.0f}% of single needles. "
            + RETRIEVAL_ADVICE
        )
    if (kept := trained["short"].get("share_of_teacher", 100)) < KEPT_ACCURACY:
        remedy = "" if harmed else " Try more steps, or more logit loss."
        advice.append(f"Short-text accuracy is only {kept:.1f}% of the teacher's.{remedy}")
    return advice


def judge(models: dict[str, Any], target: int) -> dict[str, Any] | None:
    """ "worse" if any measure clearly fell, else "better" if any clearly rose, else "unchanged"."""
    if not {"untrained", "trained"} <= models.keys():
        return None
    changes = _changes(models["untrained"], models["trained"])
    losses, gains = ([text for direction, text in changes if direction == wanted] for wanted in (-1, 1))
    if losses:
        outcome, headline = "worse", f"Training made the student worse: {'; '.join(losses)}."
    elif gains:
        outcome, headline = "better", f"Training made the student better: {'; '.join(gains)}."
    else:
        outcome, headline = "unchanged", "Training made no clear difference."
    advice = _advice(models["trained"], target, harmed=bool(losses))
    return {"outcome": outcome, "headline": headline, "advice": advice}
