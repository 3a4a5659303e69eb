"""The `lm` and `logit` terms, which share one tiled pass through the output embedding."""

from typing import Any

from torch import Tensor, nn

from linearard_dist.losses.base import Outputs, Term
from linearard_dist.models.spec import ModelSpec
from linearard_dist.ops.vocabulary import vocabulary_loss
from linearard_dist.parallel.shard import Tap


class Head(nn.Module):
    """Holds both output embeddings, often one frozen tensor, so that ZeRO-3 gathers them once for all tiles.

    If they are padded to different sizes, the rows that only one of them has are left out. No token has those ids.
    """

    def __init__(self, weight: nn.Parameter, teacher_weight: nn.Parameter, spec: ModelSpec) -> None:
        super().__init__()
        self.weight = weight
        self.teacher_weight = teacher_weight
        self._rows = spec.shared_vocab_size
        # `vocabulary_loss` applies the student's scale to both models' logits.
        self._teacher_scale = spec.teacher.logit_transform.scale / spec.logit_transform.scale

    def forward(self, hidden: Tensor, teacher_hidden: Tensor | None, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Call `vocabulary_loss` with these weights. The hidden states are [tokens, width]."""
        teacher = None
        if teacher_hidden is not None:
            if self._teacher_scale != 1:
                teacher_hidden = teacher_hidden * self._teacher_scale
            teacher = (teacher_hidden, self._shared_rows(self.teacher_weight))
        return vocabulary_loss(hidden, self._shared_rows(self.weight), teacher=teacher, **options)

    def _shared_rows(self, weight: Tensor) -> Tensor:
        return weight[: self._rows] if len(weight) > self._rows else weight


class NextToken(Term):
    """Cross-entropy against the labels (`lm`), and KL from the teacher's next-token distribution (`logit`)."""

    def student_taps(self) -> list[Tap]:
        if not (self.batch_spec.loss.lm or self.batch_spec.loss.logit):
            return []
        return [Tap("hidden", self.spec.layers - 1)]

    def teacher_taps(self) -> list[Tap]:
        return [self._teacher_hidden] if self.batch_spec.loss.logit else []

    def __call__(self, outputs: Outputs) -> tuple[Tensor, dict[str, Tensor]]:
        weights = self.batch_spec.loss
        labels = outputs.labels
        (last_hidden,) = self.student_taps()
        total, cross_entropy, kl = outputs.head(
            outputs.student[last_hidden].flatten(0, 1),
            outputs.teacher[self._teacher_hidden].flatten(0, 1) if weights.logit else None,
            labels=(labels.ids.flatten(), labels.weights.flatten()) if weights.lm else None,
            lm=weights.lm / labels.count,
            logit=weights.logit / self.batch_tokens,
            kd_mask=None if labels.kd_mask is None else labels.kd_mask.flatten(),
            transform=self.spec.logit_transform,
        )
        metrics = {}
        if weights.lm:
            metrics["lm"] = cross_entropy / labels.count
        if weights.logit:
            metrics["logit"] = kl / self.batch_tokens
        return total, metrics

    @property
    def _teacher_hidden(self) -> Tap:
        return Tap("hidden", self.spec.teacher.layers - 1)
