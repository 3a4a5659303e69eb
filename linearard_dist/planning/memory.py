"""Estimates the peak bytes that PyTorch allocates on each rank. The CUDA context and NCCL come on top."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from linearard_dist.config.schema import Tune
from linearard_dist.config.stages import BatchSpec
from linearard_dist.losses import Objective
from linearard_dist.models.recompute import Recompute
from linearard_dist.models.spec import ModelSpec
from linearard_dist.ops.vocabulary import tile_rows
from linearard_dist.parallel.layout import Layout
from linearard_dist.parallel.shard import Shard, Tap, size_of
from linearard_dist.planning.zero_config import offload_device

REMEDIES = (
    "lower memory.gib (micro-batches and recomputation follow it), set memory.recompute=all or memory.frozen=sharded, "
    "raise parallel.sequence, use tune.method=lora, or set deepspeed=ds_configs/zero3_offload.json"
)


def trainable_parameters(spec: ModelSpec, tune: Tune) -> int:
    """Return the number of parameters that `tune` trains. The biases of the projections are not counted."""
    qkv_width = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
    if tune.method == "lora":
        return spec.layers * tune.rank * (len(spec.projections) * spec.width + qkv_width)
    if tune.method == "full":
        return spec.parameters
    return spec.layers * spec.width * qkv_width


@dataclass(frozen=True)
class MemoryModel:
    """The memory estimate for one model on one layout. All results are bytes on one rank."""

    spec: ModelSpec
    tune: Tune
    layout: Layout
    zero: dict[str, Any]  # the DeepSpeed config
    itemsize: int  # of weights and activations
    resident: bool  # whether every student keeps the frozen weights in full, outside ZeRO-3
    local_teacher: bool  # whether the teacher runs inside the students

    @property
    def separate_teacher_parameters(self) -> int:
        """Those of a separate teacher that the students hold: all if it runs inside them, and otherwise its head."""
        teacher = self.spec.separate_teacher
        if teacher is None:
            return 0
        if self.local_teacher:
            return teacher.parameters
        return teacher.vocab_size * teacher.width if self.layout.teachers else 0

    @property
    def shares_weights_with_teacher(self) -> bool:
        """Whether a student's frozen weights are also the teacher's, beside a copy of the trainable ones."""
        return self.local_teacher and self.spec.separate_teacher is None

    def tap_bytes(self, spec: ModelSpec, taps: Iterable[Tap], shard: Shard) -> int:
        """Return the size of one shard of these taps of the model with `spec`, for one sequence."""
        return self.itemsize * sum(math.prod(shard.shape(tap, spec.width, spec.head_dim)) for tap in taps)

    def message_bytes(self, batch_spec: BatchSpec, objective: Objective) -> int:
        """Return the size of the teacher's targets for one whole sequence."""
        teacher = self.spec.teacher
        whole = Shard(batch_spec.seq_len, teacher.heads, teacher.kv_heads)
        return self.tap_bytes(teacher, objective.teacher_taps, whole)

    def teacher_bytes(self, batch_spec: BatchSpec, objective: Objective, queue: int) -> float:
        """Return the peak of a teacher rank that runs `queue` sequences ahead of the students."""
        # Beside the queue, one message is in flight, one is being computed, and one is being packed.
        messages = (queue + 3) * self.message_bytes(batch_spec, objective)
        teacher = self.spec.teacher
        return teacher.parameters * self.itemsize + messages + self.working_set(teacher, batch_spec.seq_len, 1)

    def student_bytes(
        self, batch_spec: BatchSpec, objective: Objective, micro_batch: int, recompute: Recompute
    ) -> float:
        """Return the peak of a student: its weights and optimizer state, and the largest of a step's three phases."""
        local_trainable = trainable_parameters(self.spec, self.tune) / self.layout.students
        update: float = 0
        if not offload_device(self.zero, "optimizer"):
            update = 6 * min(local_trainable, self._zero_option("sub_group_size", 1e9))
        # With resident weights, the gradients are reduced only when the backward pass has ended.
        gradients = local_trainable * self.layout.students * self.itemsize if self.resident else 0
        activations = self._activations(batch_spec, objective, micro_batch, recompute)
        if self.tune.method == "full":  # its gradients can grow faster than the backward pass frees activations
            activations += gradients
        return self._weights_and_optimizer() + max(update, gradients, activations)

    def offloaded_bytes(self, batch_spec: BatchSpec, micro_batch: int, recompute: Recompute) -> int:
        """Return the size of a student's layer inputs in pinned host memory."""
        if not recompute.offload:
            return 0
        tokens = micro_batch * math.ceil(batch_spec.seq_len / self.layout.sequence)
        layer_input = tokens * self.spec.width * self.itemsize
        return recompute.layers * 2 ** (layer_input - 1).bit_length()  # PyTorch pins memory in powers of two

    def _zero_option(self, key: str, default: float) -> Any:
        return self.zero["zero_optimization"].get(key, default)

    def _weights_and_optimizer(self) -> float:
        trainable = trainable_parameters(self.spec, self.tune)
        frozen = self.spec.parameters + self.separate_teacher_parameters
        if self.tune.method != "lora" and not self.shares_weights_with_teacher:
            frozen -= trainable

        if self.resident:
            sharded = trainable
            gathered = frozen + trainable
        else:
            sharded = frozen + trainable
            max_live = self._zero_option("stage3_max_live_parameters", 1e9)
            gathered = min(sharded, max_live + self._zero_option("stage3_prefetch_bucket_size", 5e7))
        elements = gathered + self._zero_option("reduce_bucket_size", 5e8)
        if not offload_device(self.zero, "param"):
            elements += sharded / self.layout.students

        total = elements * self.itemsize
        if not offload_device(self.zero, "optimizer"):
            total += 16 * trainable / self.layout.students  # in fp32: the master weight, two moments and the gradient
        return total

    def working_set(self, spec: ModelSpec, tokens: float, share: float) -> float:
        """Return a `share` of what one layer of the model with `spec` allocates while it runs, and then frees."""
        architecture = spec.architecture
        attention = 2 * (spec.heads + 2 * spec.kv_heads) * spec.head_dim
        mlp = (architecture.saved_mlp_tensors + 1) * architecture.mlp_width
        hidden = architecture.saved_hidden_tensors * spec.width
        return share * tokens * (attention + mlp + hidden) * self.itemsize

    def _activations(
        self, batch_spec: BatchSpec, objective: Objective, micro_batch: int, recompute: Recompute
    ) -> float:
        spec = self.spec
        shard = Shard(batch_spec.seq_len, spec.heads, spec.kv_heads, 0, self.layout.sequence)  # rank 0's is the largest
        tokens = micro_batch * size_of(shard.tokens)
        saved = self._saved_for_backward(shard, objective, micro_batch, recompute)
        targets = micro_batch * self.tap_bytes(spec.teacher, objective.teacher_taps, shard)
        taps = targets + micro_batch * self.tap_bytes(spec, objective.student_taps, shard)
        cosine_inputs = 0  # fp32 copies of both models' hidden states
        if batch_spec.loss.hidden:
            cosine_inputs = 8 * tokens * spec.width * sum(tap.kind == "hidden" for tap in objective.student_taps)
        transient = max(self._vocabulary_loss(batch_spec, tokens), self.working_set(spec, tokens, 0.7))
        student_pass = saved + taps + cosine_inputs + transient
        if spec.separate_teacher and self.local_teacher and targets:  # its pass ends before the student's begins
            return max(student_pass, targets + self.working_set(spec.separate_teacher, tokens, 1))
        return student_pass

    def _saved_for_backward(self, shard: Shard, objective: Objective, micro_batch: int, recompute: Recompute) -> float:
        spec = self.spec
        tokens = micro_batch * size_of(shard.tokens)
        head_elements = micro_batch * shard.length * spec.head_dim
        attention = 2 * (size_of(shard.queries) + size_of(shard.keys)) * head_elements
        experts = 0 if self.resident else spec.architecture.expert_parameters  # autograd keeps them once gathered
        layer_bytes = (tokens * self._saved_per_token() + attention + experts) * self.itemsize

        depth = 1 + max(tap.layer for tap in objective.student_taps)
        recomputed = min(recompute.layers, depth)
        not_run = 0 if Tap("hidden", depth - 1) in objective.student_taps else 0.7  # of a layer that stops at Q/K/V
        saved_layers = max(depth - recomputed - not_run, 1)
        layer_inputs = (1 if recompute.offload else recomputed) * tokens * spec.width
        attention_outputs = recomputed * size_of(shard.queries) * head_elements if recompute.keep_attention else 0
        return saved_layers * layer_bytes + (layer_inputs + attention_outputs) * self.itemsize

    def _saved_per_token(self) -> float:
        """Return the elements that a layer saves for each token, outside attention."""
        spec = self.spec
        architecture = spec.architecture
        elements: float = architecture.saved_hidden_tensors * spec.width
        elements += architecture.saved_mlp_tensors * architecture.mlp_width
        if self.tune.method == "lora":
            elements += len(spec.projections) * self.tune.rank
            if self.tune.dropout:  # each adapter saves an input of its own and a mask, in place of one shared input
                elements += len(spec.projections) * spec.width * (1 + 1 / self.itemsize) - spec.width
        # A trained linear layer saves its input. ZeRO-3's do so even when they are frozen.
        if self.tune.method == "full" or not self.resident:
            elements += spec.width + architecture.mlp_width
            if self.layout.sequence > 1:
                elements += spec.heads * spec.head_dim
        return elements

    def _vocabulary_loss(self, batch_spec: BatchSpec, tokens: int) -> int:
        if not (batch_spec.loss.lm or batch_spec.loss.logit):
            return 0
        spec = self.spec
        tile = min(tokens, tile_rows(spec.vocab_size, "cuda")) * spec.vocab_size
        copies = 2  # the student's logits and their gradient
        if batch_spec.loss.logit:
            copies += 1
        if spec.logit_transform.cap:
            copies += 2
        head_gradient = 8 * spec.vocab_size * spec.width if self.tune.method == "full" else 0
        return tile * copies * self.itemsize + head_gradient
