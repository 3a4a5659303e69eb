"""Losses over the vocabulary, a tile of tokens at a time, so that no [tokens, vocabulary] tensor exists."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from linearard_dist.ops.elementwise import soft_cap

TILE_ELEMENTS = {"cuda": 1 << 26, "cpu": 1 << 23}


@dataclass(frozen=True)
class Logits:
    """What a model does to its head's output."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, products: Tensor) -> Tensor:
        return soft_cap(products if self.scale == 1 else products * self.scale, self.cap)

    def backward(self, grad: Tensor, logits: Tensor) -> Tensor:
        """From the gradient of the `logits` that it gave to that of the products, in place."""
        if self.cap:
            grad.mul_(1 - (logits / self.cap).square_())
        return grad if self.scale == 1 else grad.mul_(self.scale)


PLAIN = Logits()


def tile_rows(vocab_size: int, device_type: str) -> int:
    return max(8, TILE_ELEMENTS[device_type] // vocab_size // 8 * 8)


def plain_losses(
    student: Tensor,
    teacher: Tensor | None,
    ids: Tensor | None,
    counts: Tensor | None,
    taught: Tensor | None,
    lm: float,
    logit: float,
) -> tuple[Tensor, Tensor]:
    """For logits of [tokens, vocabulary]: the summed cross-entropy and KL, [2], and their weighted gradient."""
    sums, log_p = student.new_zeros(2, dtype=torch.float32), student.log_softmax(-1, dtype=torch.float32)
    pull: Tensor | float = 0.0  # the total weight of each row's targets
    if ids is not None and counts is not None:
        sums[0] = -(log_p.gather(1, ids[:, None]) * counts[:, None]).sum()
        pull = lm * counts[:, None]
    if teacher is not None:
        target = teacher.log_softmax(-1, dtype=torch.float32)
        log_ratio = target - log_p
        target.exp_()
        if taught is not None:
            target.mul_(taught[:, None])
        sums[1] = log_ratio.mul_(target).sum()
        pull = pull + logit * (1 if taught is None else taught[:, None])
    grad = log_p.exp_().mul_(pull)
    if ids is not None and counts is not None:
        grad.scatter_add_(1, ids[:, None], -lm * counts[:, None])
    if teacher is not None:
        grad.sub_(target, alpha=logit)
    return sums, grad.to(student.dtype)


class _TiledLoss(torch.autograd.Function):
    """Takes the gradient while a tile's logits are at hand, so the backward pass needs neither them nor the weight."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: tuple[Tensor, Tensor] | None,
        teacher: tuple[Tensor, Tensor] | None,
        lm: float,
        logit: float,
        taught: Tensor | None,
        finish: Logits,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if hidden.is_cuda:
            from linearard_dist.kernels.vocabulary import losses
        else:
            losses = plain_losses
        sums, d_hidden = hidden.new_zeros(2, dtype=torch.float32), torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        step = tile_rows(len(weight), hidden.device.type)
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = finish(hidden[rows] @ weight.T)
            target = None if teacher is None else finish(teacher[0][rows] @ teacher[1].T)
            ids, counts, asked = (x if x is None else x[rows].contiguous() for x in (*(labels or (None, None)), taught))
            found, grad = losses(logits, target, ids, counts, asked, lm, logit)
            sums += found
            grad = finish.backward(grad, logits)
            d_hidden[rows] = grad @ weight
            if d_weight is not None:
                d_weight += grad.T @ hidden[rows]
            del logits, target, grad
        entropy, divergence = (value.clone() for value in sums)
        ctx.save_for_backward(d_hidden, d_weight)
        ctx.mark_non_differentiable(entropy, divergence)
        return lm * entropy + logit * divergence, entropy, divergence

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight = ctx.saved_tensors
        d_weight = None if d_weight is None else (d_weight * upstream).to(d_hidden.dtype)
        return d_hidden * upstream, d_weight, None, None, None, None, None, None


def vocabulary_loss(
    hidden: Tensor,
    weight: Tensor,
    *,
    labels: tuple[Tensor, Tensor] | None,
    teacher: tuple[Tensor, Tensor] | None,
    lm: float,
    logit: float,
    taught: Tensor | None = None,
    finish: Logits = PLAIN,
) -> tuple[Tensor, Tensor, Tensor]:
    """(lm * cross-entropy + logit * KL, cross-entropy, KL), each summed over tokens. Only the first has a gradient.

    Args:
        hidden: the student's last hidden state, [tokens, width].
        weight: its output embedding, [vocabulary, width].
        labels: next tokens and how much each counts, both [tokens]; None leaves the cross-entropy out.
        teacher: the teacher's `hidden` and `weight`; None leaves the KL out.
        taught: [tokens], true where the KL counts; None for everywhere.
    """
    return _TiledLoss.apply(hidden, weight, labels, teacher, lm, logit, taught, finish)
