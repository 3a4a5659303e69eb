"""What makes two recipes the same run."""

from typing import Any

from linearard_dist.config.schema import Recipe
from linearard_dist.hashing import digest

VERSION = 1
# These say how and where a run is carried out. The model and the data are compared by content instead of by path.
_FREE_TO_CHANGE: dict[str, Any] = {
    **dict.fromkeys(("model", "output", "data", "parallel", "memory", "deepspeed", "attention"), True),
    **dict.fromkeys(("checkpoint", "eval", "wandb", "trust_remote_code"), True),
    "stages": {"__all__": {"micro_batch": True, "mix": {"__all__": {"micro_batch"}}}},
}


def dotted(tree: Any, prefix: str = "") -> dict[str, Any]:
    if not (isinstance(tree, dict | list) and tree):
        return {prefix.rstrip("."): tree}
    branches = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {key: leaf for name, branch in branches for key, leaf in dotted(branch, f"{prefix}{name}.").items()}


def _keys(recipe: Recipe) -> dict[str, Any]:
    """Defaults are left out, so that a key that a later release adds changes nothing."""
    return dotted(recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE, exclude_defaults=True))


def fingerprint(recipe: Recipe) -> str:
    return digest(_keys(recipe))


def continues(recipe: Recipe, taken: str) -> bool:
    """Whether it is the recipe with that fingerprint, or that one with further stages."""
    return any(fingerprint(_first(recipe, count + 1)) == taken for count in range(len(recipe.stages)))


def _first(recipe: Recipe, stages: int) -> Recipe:
    return recipe.model_copy(update={"stages": recipe.stages[:stages]})


def changes(begun: Recipe, recipe: Recipe) -> list[str]:
    """How `recipe` differs from the one that a run began with. Stages that it appends are no difference."""
    if bool(recipe.stages) != bool(begun.stages):
        return ["only one of the two has automatic stages"]
    if len(recipe.stages) < len(begun.stages):
        return [f"it has {len(begun.stages)} stages, now {len(recipe.stages)}"]
    before, now = _keys(begun), _keys(_first(recipe, len(begun.stages)))
    return [
        f"{key} was {before.get(key, 'the default')}, now {now.get(key, 'the default')}"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key)
    ]
