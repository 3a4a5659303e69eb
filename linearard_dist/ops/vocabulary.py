"""The output projection fused with cross-entropy and distillation KL.

Logits are computed for a tile of tokens at a time, so no [tokens, vocabulary] tensor ever exists.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from linearard_dist.ops.elementwise import soft_cap

TILE_ELEMENTS = {"cuda": 1 << 26, "cpu": 1 << 23}


@dataclass(frozen=True)
class LogitTransform:
    """The scaling and soft-capping that a model applies to the output of its LM head."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, head_output: Tensor) -> Tensor:
        if self.scale != 1:
            head_output = head_output * self.scale
        return soft_cap(head_output, self.cap)

    def backward(self, grad: Tensor, logits: Tensor) -> Tensor:
        """Turn the gradient of the transformed `logits` into that of the head's output, in place."""
        if self.cap:
            grad.mul_(1 - (logits / self.cap).square_())
        if self.scale != 1:
            grad.mul_(self.scale)
        return grad


IDENTITY = LogitTransform()


def tile_rows(vocab_size: int, device_type: str) -> int:
    """Return the number of tokens in one tile of logits. cuBLAS is fastest on a multiple of its own tiles."""
    rows = TILE_ELEMENTS[device_type] // vocab_size
    multiple = 128 if rows >= 128 else 8
    return max(round(rows / multiple), 1) * multiple


def torch_losses(
    student: Tensor,
    teacher: Tensor | None,
    label_ids: Tensor | None,
    label_weights: Tensor | None,
    kd_mask: Tensor | None,
    lm: float,
    logit: float,
) -> tuple[Tensor, Tensor]:
    """Compute the losses of one tile of logits and their gradient, in plain PyTorch.

    Args:
        student: logits, [tokens, vocabulary].
        teacher: logits of the same shape. None leaves the KL out.
        label_ids: [tokens]. None leaves the cross-entropy out.
        label_weights: [tokens], each label's weight in the cross-entropy.
        kd_mask: [tokens], true where the KL counts. None means everywhere.
        lm: the weight of the cross-entropy in the gradient.
        logit: the weight of the KL in the gradient.

    Returns:
        The summed cross-entropy and KL as one fp32 tensor, [2], and the gradient of `student`.
    """
    sums = student.new_zeros(2, dtype=torch.float32)
    log_p = student.log_softmax(-1, dtype=torch.float32)
    target_mass: Tensor | float = 0.0  # the total weight of each row's targets
    if label_ids is not None and label_weights is not None:
        sums[0] = -(log_p.gather(1, label_ids[:, None]) * label_weights[:, None]).sum()
        target_mass = lm * label_weights[:, None]
    if teacher is not None:
        target = teacher.log_softmax(-1, dtype=torch.float32)
        log_ratio = target - log_p
        target.exp_()
        if kd_mask is None:
            target_mass = target_mass + logit
        else:
            target.mul_(kd_mask[:, None])
            target_mass = target_mass + logit * kd_mask[:, None]
        sums[1] = log_ratio.mul_(target).sum()

    grad = log_p.exp_().mul_(target_mass)
    if label_ids is not None and label_weights is not None:
        grad.scatter_add_(1, label_ids[:, None], -lm * label_weights[:, None])
    if teacher is not None:
        grad.sub_(target, alpha=logit)
    return sums, grad.to(student.dtype)


def _tile(x: Tensor | None, rows: slice) -> Tensor | None:
    return None if x is None else x[rows].contiguous()


class _TiledLoss(torch.autograd.Function):
    """Computes each tile's gradient in the forward pass, so the backward pass needs neither logits nor the weight."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: tuple[Tensor, Tensor] | None,
        teacher: tuple[Tensor, Tensor] | None,
        lm: float,
        logit: float,
        kd_mask: Tensor | None,
        transform: LogitTransform,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if hidden.is_cuda:
            from linearard_dist.kernels.vocabulary import losses
        else:
            losses = torch_losses
        label_ids, label_weights = labels or (None, None)
        sums = hidden.new_zeros(2, dtype=torch.float32)
        d_hidden = torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None

        step = tile_rows(len(weight), hidden.device.type)
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = transform(hidden[rows] @ weight.T)
            teacher_logits = None
            if teacher is not None:
                teacher_hidden, teacher_weight = teacher
                teacher_logits = transform(teacher_hidden[rows] @ teacher_weight.T)
            tile_sums, grad = losses(
                logits,
                teacher_logits,
                _tile(label_ids, rows),
                _tile(label_weights, rows),
                _tile(kd_mask, rows),
                lm,
                logit,
            )
            sums += tile_sums
            grad = transform.backward(grad, logits)
            d_hidden[rows] = grad @ weight
            if d_weight is not None:
                d_weight += grad.T @ hidden[rows]
            del logits, teacher_logits, grad  # before the next tile's are allocated

        cross_entropy = sums[0].clone()
        kl = sums[1].clone()
        ctx.save_for_backward(d_hidden, d_weight)
        ctx.mark_non_differentiable(cross_entropy, kl)
        return lm * cross_entropy + logit * kl, cross_entropy, kl

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight = ctx.saved_tensors
        if d_weight is not None:
            d_weight = (d_weight * upstream).to(d_hidden.dtype)
        return d_hidden * upstream, d_weight, None, None, None, None, None, None


def vocabulary_loss(
    hidden: Tensor,
    weight: Tensor,
    *,
    labels: tuple[Tensor, Tensor] | None,
    teacher: tuple[Tensor, Tensor] | None,
    lm: float,
    logit: float,
    kd_mask: Tensor | None = None,
    transform: LogitTransform = IDENTITY,
) -> tuple[Tensor, Tensor, Tensor]:
    """Project hidden states to logits, and compute the cross-entropy and KL(teacher ‖ student).

    Args:
        hidden: the student's last hidden state, [tokens, width].
        weight: its output embedding, [vocabulary, width].
        labels: the next tokens and the loss weight of each, both [tokens]. None leaves the cross-entropy out.
        teacher: the teacher's `hidden` and `weight`. None leaves the KL out.
        lm: the weight of the cross-entropy.
        logit: the weight of the KL.
        kd_mask: [tokens], true where the KL counts. None means everywhere.
        transform: applied to the logits of both models.

    Returns:
        `lm * cross_entropy + logit * kl`, `cross_entropy` and `kl`, each summed over tokens. Only the first has a
        gradient.
    """
    return _TiledLoss.apply(hidden, weight, labels, teacher, lm, logit, kd_mask, transform)
