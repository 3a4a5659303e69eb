"""Adapts the losses of an automatic recipe to what its teacher can serve."""

import math
from typing import Any

from linearard_dist.config.schema import Recipe
from linearard_dist.config.stages import Stage
from linearard_dist.losses import SAME_SHAPE_TERMS
from linearard_dist.models.spec import ModelSpec, window_of_every_layer

SEPARATE_TEACHER_LOGIT_WEIGHT = 1


def with_losses_for_teacher(recipe: Recipe, spec: ModelSpec) -> Recipe:
    """Return `recipe` with the terms that its teacher can serve.

    A teacher of another shape has only `logit` to give, and only within its native length. A separate teacher whose
    attention covers the long batches gives `logit` there too. One with a shorter sliding window in every layer never
    does, since it would teach the student to ignore far text. Only the model's own original gives `hidden`: any other
    teacher's hidden states may lie in an unrelated basis.
    """
    stages = []
    for stage in recipe.stages:
        keys = stage.model_dump(exclude_unset=True)
        for batch in (keys, *keys.get("mix", ())):
            _adapt(batch, spec)
            if spec.separate_teacher and not recipe.is_repair:
                batch["loss"].pop("hidden", None)
        stages.append(Stage.model_validate(keys))
    return recipe.model_copy(update={"stages": tuple(stages)})


def _adapt(batch: dict[str, Any], spec: ModelSpec) -> None:
    loss = batch["loss"]
    length = batch["seq_len"]
    is_in_window = length <= (window_of_every_layer(spec.teacher.teacher_config) or math.inf)
    is_in_range = length <= spec.teacher.native_length
    is_distilled = any(loss.get(name) for name in SAME_SHAPE_TERMS)
    if spec.separate_teacher and is_distilled and is_in_window and is_in_range:
        loss.setdefault("logit", SEPARATE_TEACHER_LOGIT_WEIGHT)
    can_give_logit = is_in_window and (is_in_range or spec.teacher_has_same_shape)
    if length > spec.native_length and not can_give_logit:
        loss["logit"] = 0
    if not spec.teacher_has_same_shape:
        loss.update(dict.fromkeys(SAME_SHAPE_TERMS, 0))
