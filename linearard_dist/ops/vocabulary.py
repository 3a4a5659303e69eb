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
        entropy, divergence = (hidden.new_zeros((), dtype=torch.float32) for _ in range(2))
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        step = tile_rows(len(weight), hidden.device.type)
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = finish(hidden[rows] @ weight.T)
            log_p = logits.log_softmax(-1, dtype=torch.float32)
            pull: Tensor | float = 0.0  # the total weight of each row's targets
            if labels is not None:
                ids, counts = labels[0][rows, None], labels[1][rows, None]
                entropy -= (log_p.gather(1, ids) * counts).sum()
                pull = lm * counts
            if teacher is not None:
                target = finish(teacher[0][rows] @ teacher[1].T).log_softmax(-1, dtype=torch.float32)
                log_ratio = target - log_p
                target.exp_()
                if taught is not None:
                    target.mul_(taught[rows, None])
                divergence += log_ratio.mul_(target).sum()
                pull = pull + logit * (1 if taught is None else taught[rows, None])
            grad = log_p.exp_().mul_(pull)
            if labels is not None:
                grad.scatter_add_(1, ids, -lm * counts)
            if teacher is not None:
                grad.sub_(target, alpha=logit)
            grad = finish.backward(grad, logits).to(hidden.dtype)
            d_hidden[rows] = grad @ weight
            if d_weight is not None:
                d_weight += grad.T @ hidden[rows]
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
