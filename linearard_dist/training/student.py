"""The student: the RoPE-scaled model under ZeRO-3, and one optimizer step of it."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp

from linearard_dist.data.samples import Sample, Sampler
from linearard_dist.kernels.devices import is_hopper
from linearard_dist.losses.base import Outputs
from linearard_dist.losses.next_token import Head
from linearard_dist.models import hub, projections, tuning
from linearard_dist.models.decoder import Decoder
from linearard_dist.models.positions import PositionMaker, Positions
from linearard_dist.models.self_check import patch_and_verify
from linearard_dist.models.teacher import load_teacher, load_teacher_head, patch_teacher
from linearard_dist.ops.attention import choose_backend
from linearard_dist.parallel.bridge import Receiver
from linearard_dist.parallel.hardware import GIB
from linearard_dist.parallel.shard import Shard
from linearard_dist.planning.plan import Plan
from linearard_dist.planning.schedule import Batch, MicroBatch, Step
from linearard_dist.planning.shared_passes import JointObjective
from linearard_dist.runs.checkpoints import Checkpoint
from linearard_dist.training import engine
from linearard_dist.training.inputs import (
    Inputs,
    documents_of,
    joined_positions,
    labels_of,
    split_rows,
    stack_on_device,
)
from linearard_dist.training.targets import BridgedTargets, LocalTargets, NoTargets, Targets
from linearard_dist.training.teacher import Teacher


def load_weights(plan: Plan, device: torch.device) -> Any:
    """Load the model with the scaled RoPE: in full on `device` if frozen weights are resident, or else into shards."""
    recipe = plan.recipe
    placement = _placement(plan, device)
    return hub.load_model(recipe.model, plan.spec.student_config, plan.dtype, recipe.trust_remote_code, **placement)


def _placement(plan: Plan, device: torch.device) -> dict[str, Any]:
    if plan.memory.resident:
        return {"device_map": device}
    return {"context": engine.sharded_loading(plan.memory.zero)}


def _local_teacher_model(plan: Plan, student: Any, device: torch.device) -> Any:
    """A separate teacher is placed as the student is. Any other shares the student's frozen weights."""
    if plan.spec.separate_teacher is None:
        return tuning.frozen_copy(student, engine.gather_parameter)
    model = load_teacher(plan.recipe, plan.spec, plan.dtype, **_placement(plan, device))
    patch_teacher(model, plan.spec, device, engine.gather_parameter)
    return model.requires_grad_(False)


def _head_of_teacher_ranks(plan: Plan, student: Any, device: torch.device) -> nn.Parameter:
    """Teacher ranks send their last hidden state, and each student turns that into logits."""
    if plan.spec.separate_teacher is None:
        return tuning.frozen_copy(student.get_output_embeddings(), engine.gather_parameter).weight
    weight = load_teacher_head(plan.recipe, plan.spec).to(device, plan.dtype, copy=True)
    return nn.Parameter(weight, requires_grad=False)


class Student:
    """One student rank's model, source of targets and optimizer. `engine.connect` must have been called.

    Args:
        plan: the job's.
        model: from `load_weights`. It is patched in place.
        device: this rank's.
        sampler: produces the training samples.
        group: the sequence-parallel process group, if there is one.
        receiver: this rank's end of the bridge, if there are teacher ranks.
        resume: the checkpoint to continue from.
    """

    def __init__(
        self,
        plan: Plan,
        model: Any,
        device: torch.device,
        sampler: Sampler,
        *,
        group: Any = None,
        receiver: Receiver | None = None,
        resume: Checkpoint | None = None,
    ) -> None:
        self._plan = plan
        self._device = device
        self._sampler = sampler
        self._rank = torch.distributed.get_rank()
        recipe = plan.recipe
        spec = plan.spec
        backend = choose_backend(recipe.attention, device, plan.dtype)
        patch_and_verify(model, spec, device, engine.gather_parameter)
        tuning.unfreeze(model, spec.projections, recipe.tune)
        self._positions = PositionMaker(spec, device)
        self._decoder = Decoder(model, spec, backend, group)

        self._no_targets = NoTargets(spec.teacher, plan.dtype, device)
        self._targets: Targets = self._no_targets
        if receiver:
            self._targets = BridgedTargets(receiver, plan.layout, spec.teacher, plan.dtype, device)
        models = [model]
        head = model.get_output_embeddings().weight
        teacher_head = head
        if plan.memory.local_teacher:
            teacher_model = _local_teacher_model(plan, model, device)
            teacher = Teacher(Decoder(teacher_model, spec.teacher, backend, group), self._positions, device)
            self._targets = LocalTargets(teacher)
            models.append(teacher_model)
            teacher_head = teacher_model.get_output_embeddings().weight
        elif any(batch_plan.batch_spec.loss.logit for batch_plan in plan.batch_plans):
            teacher_head = _head_of_teacher_ranks(plan, model, device)
        self._head = Head(head, teacher_head, spec)

        if recipe.tune.method == "lora":
            torch.manual_seed(recipe.seed)
            with device:
                tuning.add_lora(model, spec.projections, recipe.tune)
        if plan.memory.resident:
            projections.fuse_lora(model)
            if recipe.fp8_gradients and plan.dtype == torch.bfloat16 and is_hopper(device):
                projections.use_fp8_gradients(model)
        self.engine = engine.Engine(
            tuning.weight_owners(*models, self._head),
            tuning.trainable(model),
            zero_config=plan.memory.zero,
            settings=recipe.optimizer,
            students=plan.layout.students,
            resident=plan.memory.resident,
            resume=resume,
        )

    def step(
        self, step: Step, wants_stop: bool = False, report_progress: Callable[[], object] = lambda: None
    ) -> tuple[dict[str, float], bool]:
        """Run one optimizer step. Every student must make this call.

        Args:
            step: its batches and learning rate.
            wants_stop: whether this rank was asked to stop.
            report_progress: called after each backward pass.

        Returns:
            The step's metrics, which are the same on all students, and whether any of them wants to stop.
        """
        start_time = time.perf_counter()
        on_gpu = self._device.type == "cuda"
        if step.within_stage == 0:
            self.engine.reset_optimizer()
        # Dropout is a function of the step, so a resumed run draws the same masks.
        seeds = np.random.SeedSequence([self._plan.recipe.seed, step.number, self._rank])
        torch.manual_seed(seeds.generate_state(1)[0])
        if on_gpu:
            bytes_before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()

        loss_shares = self._accumulate_step(step, report_progress)
        grad_norm = self.engine.step(step.lr)

        maxima = {"stop": float(wants_stop), **self._targets.metrics()}
        if on_gpu:
            peak_bytes = torch.cuda.max_memory_allocated()
            maxima["peak_gib"] = peak_bytes / GIB
            maxima["activation_gib"] = (peak_bytes - bytes_before) / GIB
        local_losses = {name: torch.stack(shares).sum().item() for name, shares in loss_shares.items()}
        maxima["seconds"] = time.perf_counter() - start_time
        losses = self._all_reduce(local_losses, ReduceOp.SUM)
        maxima = self._all_reduce(maxima, ReduceOp.MAX)
        stop = bool(maxima.pop("stop"))
        tokens_per_s = step.tokens / maxima.pop("seconds")
        return losses | {"grad_norm": grad_norm, "lr": step.lr, "tokens_per_s": tokens_per_s} | maxima, stop

    def _all_reduce(self, values: dict[str, float], op: Any) -> dict[str, float]:
        tensor = torch.tensor(list(values.values()), dtype=torch.float64, device=self._device)
        torch.distributed.all_reduce(tensor, op)
        return dict(zip(values, tensor.tolist(), strict=True))

    def _accumulate_step(self, step: Step, report_progress: Callable[[], object]) -> dict[str, list[Tensor]]:
        """Run all of this rank's micro-batches, and return their shares of each metric."""
        layout = self._plan.layout
        replica = self._rank // layout.sequence
        shares: dict[str, list[Tensor]] = defaultdict(list)
        for micro_batches in step.passes(replica, layout.replicas):
            for name, value in self._accumulate_pass(micro_batches):
                shares[name].append(value)
            report_progress()
        return shares

    def _accumulate_pass(self, micro_batches: list[MicroBatch]) -> list[tuple[str, Tensor]]:
        """Run forward and backward on these micro-batches as one. Return this rank's shares of their metrics."""
        first = micro_batches[0]
        objectives = tuple(micro_batch.batch.objective for micro_batch in micro_batches)
        batch = replace(first.batch, objective=JointObjective(objectives))
        shard = self._plan.shard(batch.batch_spec, self._rank)
        parts = [self._inputs_of(micro_batch, shard) for micro_batch in micro_batches]
        tokens = stack_on_device([sample.tokens for part in parts for sample in part.samples], self._device)
        positions = joined_positions(parts, self._device)
        teacher_samples = [sample for part in parts for sample in part.teacher_samples]
        # A teacher in this process may share sharded weights, so it runs even where its targets have weight 0.
        needs_teacher = teacher_samples and (first.samples or self._plan.memory.local_teacher)
        targets = self._targets if needs_teacher else self._no_targets
        # With resident weights the teacher needs no gathers, so it can run while DeepSpeed sets the pass up.
        early = [targets.request(batch, teacher_samples, shard)] if self._plan.memory.resident else []
        metrics = []

        def compute() -> Tensor:
            # Popped, so that the backward pass can free each target.
            collect_targets = early.pop() if early else targets.request(batch, teacher_samples, shard)
            taps = self._decoder(tokens, positions, batch.objective.student_taps, shard, batch.recompute)
            student_taps = split_rows(taps, [len(part.samples) for part in parts])
            teacher_taps = split_rows(collect_targets(), [len(part.teacher_samples) for part in parts])
            losses = []
            for micro_batch, part, ours, theirs in zip(micro_batches, parts, student_taps, teacher_taps, strict=True):
                outputs = Outputs(ours, theirs, part.labels, part.positions.documents, self._head)
                loss, terms = micro_batch.batch.objective(outputs)
                losses.append(part.weight * loss)
                prefix = f"mix{micro_batch.place - 1}/" if micro_batch.place else ""
                metrics.append(("loss", losses[-1].detach()))
                metrics.extend((prefix + name, part.weight * value) for name, value in terms.items())
            return torch.stack(losses).sum()

        # Each batch spec has its own objective, and a second one for its steps with skipped positions.
        self.engine.accumulate(compute, kind=objectives)
        return metrics

    def _inputs_of(self, micro_batch: MicroBatch, shard: Shard) -> Inputs:
        batch = micro_batch.batch
        batch_spec = batch.batch_spec
        # A replica with no samples left must still join ZeRO-3's collectives, so it repeats a sample at weight 0.
        indices = micro_batch.samples or batch.samples[:1]
        samples = [self._sampler.sample(index, batch_spec, batch.skipped) for index in indices]
        count = sum(batch_spec.seq_len - len(self._sampler.starts(index, batch_spec)) for index in batch.samples)
        return Inputs(
            samples=samples,
            teacher_samples=samples if batch.objective.teacher_taps else [],
            labels=labels_of(samples, shard.tokens, max(count, 1), self._device),
            positions=self._positions_of(batch, samples),
            weight=1.0 if micro_batch.samples else 0.0,
        )

    def _positions_of(self, batch: Batch, samples: list[Sample]) -> Positions:
        length = batch.batch_spec.seq_len
        documents = documents_of(samples, self._device)
        if batch.skipped:
            position_ids = stack_on_device([sample.positions for sample in samples], self._device)
            positions = self._positions.skipped(position_ids, documents)
        else:
            positions = self._positions.student(length).within(documents)
        if batch.batch_spec.relation_positions == "own":
            return positions
        return positions.with_tap_angles_of(self._positions.teacher(length, batch.grouping).within(documents))
