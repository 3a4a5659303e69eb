"""Adapts the losses of an automatic recipe to a separate teacher."""

import math
from typing import Any

from linearard_dist.config.schema import Recipe
from linearard_dist.config.stages import Stage
from linearard_dist.losses import SAME_SHAPE_TERMS
from linearard_dist.models.spec import ModelSpec, window_of_every_layer

LONG_LOGIT_WEIGHT = 1


def with_losses_for_teacher(recipe: Recipe, spec: ModelSpec) -> Recipe:
    """Return `recipe` with the terms that its teacher can serve. Without a separate teacher, nothing changes.

    A teacher of another shape has only `logit` to give. The rule leaves that term out of the long batches, for which
    the base model would need grouped positions. It is added there if the teacher's attention covers them.
    """
    if spec.separate_teacher is None:
        return recipe
    stages = []
    for stage in recipe.stages:
        keys = stage.model_dump(exclude_none=True)
        for batch in (keys, *keys["mix"]):
            _adapt(batch, spec)
        stages.append(Stage.model_validate(keys))
    return recipe.model_copy(update={"stages": tuple(stages)})


def _adapt(batch: dict[str, Any], spec: ModelSpec) -> None:
    loss = batch["loss"]
    is_distilled = any(loss[name] for name in SAME_SHAPE_TERMS)
    reach = min(spec.teacher.native_length, window_of_every_layer(spec.teacher.teacher_config) or math.inf)
    if is_distilled and not loss["logit"] and batch["seq_len"] <= reach:
        loss["logit"] = LONG_LOGIT_WEIGHT
    if not spec.teacher_has_same_shape:
        loss.update(dict.fromkeys(SAME_SHAPE_TERMS, 0))
