"""Leaves out those losses of an automatic recipe that its teacher cannot serve."""

from typing import Any

from linearard_dist.config.schema import Recipe
from linearard_dist.config.stages import Stage
from linearard_dist.losses import SAME_SHAPE_TERMS
from linearard_dist.models.spec import ModelSpec, window_of_every_layer


def with_losses_for_teacher(recipe: Recipe, spec: ModelSpec) -> Recipe:
    """Return `recipe` with the terms that its teacher can serve.

    A teacher of another shape has only `logit` to give, and only within its native length. A teacher with a sliding
    window in every layer gives no `logit` in a long stage beyond it, since it would teach to ignore far text.
    """
    stages = []
    for stage in recipe.stages:
        keys = stage.model_dump(exclude_unset=True)
        for batch in (keys, *keys.get("mix", ())):
            _adapt(batch, spec)
        stages.append(Stage.model_validate(keys))
    return recipe.model_copy(update={"stages": tuple(stages)})


def _adapt(batch: dict[str, Any], spec: ModelSpec) -> None:
    loss = batch["loss"]
    length = batch["seq_len"]
    window = window_of_every_layer(spec.teacher.teacher_config)
    is_beyond_reach = bool(window and length > window)
    if not spec.teacher_has_same_shape:
        loss.update(dict.fromkeys(SAME_SHAPE_TERMS, 0))
        is_beyond_reach |= length > spec.teacher.native_length
    if is_beyond_reach and length > spec.native_length:
        loss["logit"] = 0
