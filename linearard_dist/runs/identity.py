"""Decides whether two recipes describe the same training, so that a run may resume under the second."""

from typing import Any

from linearard_dist.config.schema import Recipe
from linearard_dist.hashing import digest

# These say how and where a run is carried out. The models and the data are compared by content instead of by path.
_FREE_TO_CHANGE: dict[str, Any] = {
    **dict.fromkeys(("model", "teacher", "output", "data", "parallel", "memory", "deepspeed", "attention"), True),
    **dict.fromkeys(("checkpoint", "eval", "wandb", "trust_remote_code", "fp8_gradients"), True),
    "stages": {"__all__": {"micro_batch": True, "mix": {"__all__": {"micro_batch"}}}},
}


def fingerprint(recipe: Recipe) -> str:
    """A hash of the keys that affect the trained weights."""
    return digest(training_keys(recipe))


def continues(recipe: Recipe, earlier_fingerprint: str) -> bool:
    """Whether `recipe` is the one with that fingerprint, or that one with stages appended."""
    counts = range(1, len(recipe.stages) + 1)
    return any(fingerprint(first_stages(recipe, count)) == earlier_fingerprint for count in counts)


def changes(before: Recipe, now: Recipe) -> list[str]:
    """Describe how `now` would train differently from `before`. Stages that it appends are no difference."""
    if len(now.stages) < len(before.stages):
        return [f"it has {len(before.stages)} stages, now {len(now.stages)}"]
    return describe_changes(training_keys(before), training_keys(first_stages(now, len(before.stages))))


def describe_changes(before: dict[str, Any], now: dict[str, Any], unset: str = "the default") -> list[str]:
    """Return a phrase for each key whose value differs. `unset` stands for the value of a missing key."""
    changed = [key for key in sorted(before.keys() | now.keys()) if before.get(key) != now.get(key)]
    return [f"{key} was {before.get(key, unset)}, now {now.get(key, unset)}" for key in changed]


def first_stages(recipe: Recipe, count: int) -> Recipe:
    """Return `recipe` with only its first `count` stages."""
    return recipe.model_copy(update={"stages": recipe.stages[:count]})


def dotted(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts and lists to {"stages.0.lr": value}."""
    if not isinstance(tree, dict | list) or not tree:
        return {prefix.rstrip("."): tree}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    leaves: dict[str, Any] = {}
    for name, branch in branches:
        leaves |= dotted(branch, f"{prefix}{name}.")
    return leaves


def training_keys(recipe: Recipe) -> dict[str, Any]:
    """Return the keys that a fingerprint covers. Defaults are left out, so a later release may add keys."""
    keys = dotted(recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE, exclude_defaults=True))
    if recipe.teacher:
        keys["teacher"] = "a separate model"
    return keys
