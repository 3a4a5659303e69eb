"""`Probe`: the teacher and a throwaway student in one process, for the short measurements of calibration.

It runs the job's own forward pass and losses, but with plain PyTorch in place of ZeRO-3. So a calibration comes out the
same under every launcher and layout.
"""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from linearard_dist.config.rope import Rope
from linearard_dist.data.samples import Sample
from linearard_dist.losses.next_token import Head
from linearard_dist.models import rope, tuning
from linearard_dist.models.decoder import Decoder
from linearard_dist.models.positions import PositionMaker, Positions
from linearard_dist.models.self_check import patch_and_verify
from linearard_dist.models.spec import ModelSpec
from linearard_dist.models.teacher import patch_teacher
from linearard_dist.ops.attention import choose_backend
from linearard_dist.ops.kl import relation_kl
from linearard_dist.ops.vocabulary import vocabulary_loss
from linearard_dist.parallel.shard import Shard, Tap
from linearard_dist.planning.plan import Plan

WARMUP_STEPS = 4


class Probe:
    """Throughout, a window is [T] token ids at plain positions.

    Args:
        model: the base model, on its device or after `spread_layers`. It is patched and trained in place.
        plan: for one rank. It gives the trained weights, the optimizer, and the activation checkpointing.
        separate_teacher: the recipe's `teacher`, placed alike, if it has one. It is patched in place.
    """

    def __init__(self, model: Any, plan: Plan, separate_teacher: Any = None) -> None:
        recipe = plan.recipe
        spec = plan.spec
        self._spec = spec
        self._optimizer = recipe.optimizer
        self._device = model.device
        self._recompute = dataclasses.replace(plan.batch_plans[0].recompute, resident=True)
        self._last_hidden = Tap("hidden", spec.layers - 1)
        self._teacher_last_hidden = Tap("hidden", spec.teacher.layers - 1)
        self._grouping = plan.batch_plans[0].grouping
        self._targets: dict[bytes, Tensor] = {}  # the teacher's last hidden state, by window
        self._unscaled: dict[bytes, Tensor] = {}  # likewise, the student's with no scaling

        patch_and_verify(model, dataclasses.replace(spec, student_config=spec.teacher_config), self._device, _copy)
        tuning.unfreeze(model, spec.projections, recipe.tune)
        if separate_teacher is None:
            teacher = tuning.frozen_copy(model, _copy)
        else:
            teacher = separate_teacher.requires_grad_(False)
            patch_teacher(teacher, spec, self._device, Tensor.detach)
        if recipe.tune.method == "lora":
            torch.manual_seed(recipe.seed)
            with self._device:  # one random stream, wherever peft then moves each adapter
                tuning.add_lora(model, spec.projections, recipe.tune.model_copy(update={"dropout": 0.0}))
        backend = choose_backend(recipe.attention, self._device, plan.dtype)
        self._teacher = Decoder(teacher, spec.teacher, backend)
        self._student = Decoder(model, spec, backend)
        self._head = Head(model.get_output_embeddings().weight, teacher.get_output_embeddings().weight, spec)
        self._weights = list(tuning.trainable(model).values())
        self._positions = PositionMaker(spec, self._device)
        unscaled = dataclasses.replace(spec, student_config=spec.teacher_config, temperature=1)
        self._unscaled_positions = PositionMaker(unscaled, self._device)

    def use_scaling(self, scaling: Rope) -> None:
        """Give the student this scaling from now on."""
        config = rope.scaled_config(self._spec.teacher_config, scaling, self._spec.native_length)
        spec = dataclasses.replace(self._spec, student_config=config, temperature=scaling.temperature)
        self._positions = PositionMaker(spec, self._device)

    def logit_kl(self, window: np.ndarray) -> Tensor:
        """The `logit` loss on a window."""
        key = window.tobytes()
        if key not in self._targets:
            tap = self._teacher_last_hidden
            self._targets[key] = self._run_teacher(window, [tap])[tap][0]
        loss, _, _ = self._head(
            self._student_hidden(window, self._positions.student(len(window))),
            self._targets[key],
            labels=None,
            lm=0,
            logit=1 / len(window),
            transform=self._spec.logit_transform,
        )
        return loss

    @torch.no_grad()
    def mean_logit_kl(self, windows: Collection[np.ndarray]) -> float:
        return sum(self.logit_kl(window).item() for window in windows) / len(windows)

    @torch.no_grad()
    def scaling_kl(self, window: np.ndarray) -> float:
        """What the scaling alone costs: the student's KL from itself unscaled, whichever model the teacher is."""
        key = window.tobytes()
        if key not in self._unscaled:
            self._unscaled[key] = self._student_hidden(window, self._unscaled_positions.student(len(window)))
        unscaled = self._unscaled[key]
        scaled = self._student_hidden(window, self._positions.student(len(window)))
        head = self._head.weight
        _, _, kl = vocabulary_loss(
            scaled, head, labels=None, teacher=(unscaled, head), lm=0, logit=1, transform=self._spec.logit_transform
        )
        return kl.item() / len(window)

    def relation_kl(self, window: np.ndarray, kind: str) -> Tensor:
        """The loss of one self-relation of the final layer on a window. `kind` is "q", "k" or "v"."""
        tap = Tap(kind, self._spec.scaled_layers[-1])
        student = self._run_student(window, self._positions.student(len(window)), [tap])
        return relation_kl(student[tap], self._run_teacher(window, [tap])[tap])

    @torch.no_grad()
    def answer_loss(self, sample: Sample) -> float:
        """The student's mean cross-entropy on a sample's `answers`, at the sample's positions."""
        assert sample.answers is not None
        positions = self._positions.skipped(self._tensor(sample.positions)[None])
        hidden = self._student_hidden(sample.tokens, positions)
        places = self._tensor(np.flatnonzero(sample.answers))
        labels = self._tensor(sample.tokens)[places]
        _, cross_entropy, _ = self._head(
            hidden[places - 1],
            None,
            labels=(labels, torch.ones_like(labels, dtype=torch.float32)),
            lm=1,
            logit=0,
            transform=self._spec.logit_transform,
        )
        return cross_entropy.item() / max(len(labels), 1)  # a very short window has no room for a drill

    def gradient_norm(self, loss: Tensor) -> float:
        """The norm of a loss's gradient in the trained weights."""
        gradients = torch.autograd.grad(loss, self._weights, allow_unused=True)
        used = [gradient for gradient in gradients if gradient is not None]
        norms = [torch.linalg.vector_norm(gradient, dtype=torch.float32).to(self._device) for gradient in used]
        return torch.stack(norms).norm().item()

    def kl_after_training(self, lr: float, training: Iterable[np.ndarray], held_out: Collection[np.ndarray]) -> float:
        """Take a step of `logit` on each training window, measure the KL on the held-out ones, and undo the steps."""
        initial = [weight.detach().to("cpu", copy=True) for weight in self._weights]
        masters = [weight.detach().to(torch.float32, copy=True) for weight in self._weights]
        optimizer = torch.optim.Adam(masters, betas=self._optimizer.betas, eps=self._optimizer.eps, fused=True)
        for step, window in enumerate(training, 1):
            gradients = torch.autograd.grad(self.logit_kl(window), self._weights, materialize_grads=True)
            for master, gradient in zip(masters, gradients, strict=True):
                master.grad = gradient.float()
            del gradients
            optimizer.param_groups[0]["lr"] = lr * min(step / WARMUP_STEPS, 1)
            optimizer.step()
            optimizer.zero_grad()
            self._set_weights(masters)
        kl = self.mean_logit_kl(held_out)
        self._set_weights(initial)
        return kl

    @torch.no_grad()
    def _set_weights(self, values: list[Tensor]) -> None:
        for weight, value in zip(self._weights, values, strict=True):
            weight.copy_(value)

    @torch.no_grad()
    def _run_teacher(self, window: np.ndarray, taps: list[Tap]) -> dict[Tap, Tensor]:
        positions = self._positions.teacher(len(window), self._grouping)
        return self._teacher(self._tensor(window)[None], positions, taps, _whole(window, self._spec.teacher))

    def _run_student(self, window: np.ndarray, positions: Positions, taps: list[Tap]) -> dict[Tap, Tensor]:
        recompute = self._recompute if torch.is_grad_enabled() else None
        return self._student(self._tensor(window)[None], positions, taps, _whole(window, self._spec), recompute)

    def _student_hidden(self, window: np.ndarray, positions: Positions) -> Tensor:
        return self._run_student(window, positions, [self._last_hidden])[self._last_hidden][0]

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).long().to(self._device)


def _whole(window: np.ndarray, spec: ModelSpec) -> Shard:
    return Shard(len(window), spec.heads, spec.kv_heads)


def _copy(parameter: Tensor) -> Tensor:
    return parameter.detach().clone()
