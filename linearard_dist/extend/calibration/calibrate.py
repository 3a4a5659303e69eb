"""Runs the measurements of calibration in order, on rank 0, and logs each choice with its evidence."""

import functools
import logging
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from linearard_dist import progress
from linearard_dist.config.rope import Rope
from linearard_dist.config.stages import RelationWeights
from linearard_dist.data.vocabulary import Vocabulary
from linearard_dist.extend.calibration.learning_rate import choose_learning_rate
from linearard_dist.extend.calibration.memory import plan_for_probe
from linearard_dist.extend.calibration.probe import Probe
from linearard_dist.extend.calibration.relation_weights import choose_relation_weights
from linearard_dist.extend.calibration.scaling import MAX_SHORT_KL, choose_scaling
from linearard_dist.extend.calibration.text import CalibrationText
from linearard_dist.extend.scaling import Scalings
from linearard_dist.planning.plan import Plan

# The searches for the scaling and the rate cost as much as training on about 200 short sequences. A run that has
# fewer than this keeps the defaults.
MIN_SEQUENCES_FOR_SEARCH = 256
HELD_OUT_WINDOWS = 4  # the others are the steps of a trial

log = logging.getLogger(__name__)


class Calibration(NamedTuple):
    """What was chosen. `lr` is None if it was not measured."""

    scaling: Rope
    relation_weights: RelationWeights = RelationWeights()
    is_heavily_damaged: bool = False
    lr: float | None = None


def calibrate(
    model: Any,
    plan: Plan,
    devices: Sequence[torch.device],
    scalings: Scalings,
    text: CalibrationText,
    vocabulary: Vocabulary,
    lr_guess: float | None,
    separate_teacher: Any = None,
) -> Calibration:
    """Measure the scaling, its damage, the relations' weights and the rate. Each builds on those before it.

    Args:
        model: the base model on `devices`, in the plan's precision. It is of no use afterwards.
        plan: of the recipe with the default choices.
        devices: that of each rank whose memory is used. The probe must fit them.
        scalings: those that the request allows.
        text: to measure on.
        vocabulary: the tokens that drills are made of.
        lr_guess: where the search for the rate begins, or None if the user has set the rate.
        separate_teacher: the recipe's `teacher` on the same devices, if it has one. It is of no use afterwards either.
    """
    scaling = plan.recipe.rope
    length = len(text.windows[0])
    searches = plan.recipe.tokens >= MIN_SEQUENCES_FOR_SEARCH * length
    held_out = text.windows[:HELD_OUT_WINDOWS]
    training = text.windows[HELD_OUT_WINDOWS:]
    with progress.phase("Calibrating"):
        probe = Probe(model, plan_for_probe(plan, devices), separate_teacher)
        is_heavily_damaged = False
        if not searches:
            log.info("Scaling and learning rate: the defaults, since measuring them would outweigh so short a run.")
        elif plan.recipe.is_repair:
            is_heavily_damaged = _is_heavily_damaged(probe.mean_logit_kl(held_out))
        else:
            scaling, short_kl, table = choose_scaling(probe, scalings, text, vocabulary, plan.spec.target_length)
            log.info("Scaling: the one with *, by the untrained model's losses.\n%s", textwrap.indent(table, "  "))
            probe.use_scaling(scaling)
            is_heavily_damaged = _is_heavily_damaged(short_kl)

        weights = RelationWeights()
        if plan.spec.teacher_has_same_shape:
            weights, evidence = choose_relation_weights(probe, held_out[:2])
            log.info("Relation weights: %s.", evidence)

        if not searches or lr_guess is None:
            return Calibration(scaling, weights, is_heavily_damaged)
        before = probe.mean_logit_kl(held_out)
        trial = functools.partial(probe.kl_after_training, training=training, held_out=held_out)
        lr, evidence = choose_learning_rate(trial, lr_guess, before)
        log.info("Learning rate: %g. In %d steps, the KL went from %.3f to %s.", lr, len(training), before, evidence)
    return Calibration(scaling, weights, is_heavily_damaged, lr)


def _is_heavily_damaged(kl: float) -> bool:
    is_heavy = kl > MAX_SHORT_KL
    choice = "heavy, so the recipe distils more" if is_heavy else "light"
    log.info("Damage: %s. The untrained model's short KL is %.3f, and the limit is %g.", choice, kl, MAX_SHORT_KL)
    return is_heavy
