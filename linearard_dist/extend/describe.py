"""Tells the user what was chosen for a request, in a recipe's own keys."""

from linearard_dist.config.data import AUTO_CODE
from linearard_dist.config.reader import to_yaml
from linearard_dist.config.schema import Recipe
from linearard_dist.extend.request import Request


def describe_choices(request: Request, recipe: Recipe) -> str:
    """Return the text that a job and `linearard plan` print for a request that is not complete."""
    keys = recipe.model_dump(mode="json", exclude_defaults=True)
    chosen = {"rope": {"type": recipe.rope.type} | keys["rope"]}
    if request.has_auto_stages:
        chosen["tune"] = {"method": recipe.tune.method} | keys.get("tune", {})
        chosen["optimizer"] = {"betas": list(recipe.optimizer.betas)}
        chosen["stages"] = keys["stages"]
    if recipe.precision != request.precision:
        chosen["precision"] = recipe.precision
    lines = ["Chosen, and kept in the run's recipe.yaml:", to_yaml(chosen)]
    if request.has_auto_stages:
        lines.append(f"{AUTO_CODE} is the source of Python packages. The other auto- corpora are generated.")
    if request.has_auto_stages and not request.data.corpora:
        lines.append("There is no data of yours, so it trains on those alone. Text of your own is better.")
    return "\n".join(lines)


def unused_keys(request: Request, recipe: Recipe) -> list[str]:
    """Return a warning for each key and each corpus of the request that has no effect on the training."""
    if not request.has_auto_stages:
        return []
    drawn = {name for stage in recipe.stages for spec in stage.batch_specs for name in spec.corpora or ()}
    warnings = [
        f"corpus {name} is too small to fill a sample, so it is only evaluated on"
        for name, corpus in request.data.corpora.items()
        if corpus.weight and name not in drawn
    ]
    if recipe.tune.method != "lora":
        for key in request.tune.model_dump(exclude={"method"}, exclude_none=True):
            warnings.append(f"tune.{key} has no effect with tune.method={recipe.tune.method}: add tune.method=lora")
    return warnings
