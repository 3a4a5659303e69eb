"""The loss terms, and their sum for one kind of batch."""

import torch
from torch import Tensor

from linearard_dist.config.stages import BatchSpec
from linearard_dist.errors import InputError
from linearard_dist.losses.base import Outputs, Term
from linearard_dist.losses.hidden import Hidden
from linearard_dist.losses.next_token import NextToken
from linearard_dist.losses.relation import Relation
from linearard_dist.models.spec import ModelSpec

TERMS: tuple[type[Term], ...] = (Relation, Hidden, NextToken)
SAME_SHAPE_TERMS = ("relation", "hidden")  # the keys of `loss` that compare activations inside the two models


class Objective:
    """The weighted sum of the loss terms that a batch spec switches on.

    Args:
        batch_spec: the terms' weights and layers, and the size of the batch.
        spec: the model's.
        skipped: whether the student's positions have gaps in this batch.

    Attributes:
        student_taps: the activations that the student's forward pass must return.
        teacher_taps: the same for the teacher. Empty if no teacher is needed.
    """

    def __init__(self, batch_spec: BatchSpec, spec: ModelSpec, skipped: bool) -> None:
        for name in SAME_SHAPE_TERMS:
            if getattr(batch_spec.loss, name) and not spec.teacher_has_same_shape:
                raise InputError(
                    f"loss: `{name}` needs a teacher of the model's own shape. The teacher has "
                    f"{spec.teacher.describe_shape()}, and the model {spec.describe_shape()}: use `logit` instead"
                )
        terms = [term_class(batch_spec, spec, skipped) for term_class in TERMS]
        self.terms = [term for term in terms if term.student_taps()]
        if not self.terms:
            raise InputError("relation_weights: no term is left (only V/V applies where positions skip): raise one")
        self.student_taps = sorted({tap for term in self.terms for tap in term.student_taps()})
        self.teacher_taps = sorted({tap for term in self.terms for tap in term.teacher_taps()})

    def __call__(self, outputs: Outputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Return this rank's share of the loss, and of each term's metrics, which are detached."""
        losses = []
        metrics = {}
        for term in self.terms:
            loss, term_metrics = term(outputs)
            losses.append(loss)
            metrics.update({name: value.detach() for name, value in term_metrics.items()})
        return torch.stack(losses).sum(), metrics
