"""Grows the batches of an automatic recipe with the job's ranks, so that a large job's GPUs have work.

A few ranks can share one sequence. Any further ones are data-parallel replicas, and each needs a sequence of its own.
"""

import math

from linearard_dist.config.schema import Recipe
from linearard_dist.config.stages import Stage

RANKS_PER_SEQUENCE = 8  # the GPUs of a usual node. A larger sequence group waits for the network
MIN_STEPS = (24, 12)  # of the short and of the long stage. Eight steps at the target length have been too few


def with_grown_batches(recipe: Recipe, ranks: int, heads: int) -> Recipe:
    """Return `recipe` with fewer and larger steps, within the tokens that it has now.

    All batches of a stage grow by one factor, so the losses' weights and the corpora's shares keep their meaning. That
    factor is the number of replicas, or as much of it as leaves the stage its `MIN_STEPS`.

    Args:
        recipe: as the rule wrote it, with a short and a long stage.
        ranks: the job's number of ranks.
        heads: the model's query heads, which limit a sequence group.
    """
    replicas = math.ceil(ranks / min(RANKS_PER_SEQUENCE, heads))
    stages = []
    for stage, min_steps in zip(recipe.stages, MIN_STEPS, strict=True):
        factor = min(replicas, max(stage.steps // min_steps, 1))
        stages.append(_grown(stage, factor))
    return recipe.model_copy(update={"stages": tuple(stages)})


def _grown(stage: Stage, factor: int) -> Stage:
    return stage.model_copy(
        update={
            "steps": stage.steps // factor,
            "warmup": math.ceil(stage.warmup / factor),
            "batch": stage.batch * factor,
            "mix": tuple(batch.model_copy(update={"batch": batch.batch * factor}) for batch in stage.mix),
        }
    )
