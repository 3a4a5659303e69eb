"""Estimates the bytes that a job needs outside its training steps: for loading, in host memory, and on disk."""

import math

from linearard_dist.config.schema import Recipe
from linearard_dist.planning.memory import MemoryModel, trainable_parameters
from linearard_dist.planning.zero_config import offload_device

CHECKPOINT_BYTES = 12  # per trained parameter: its weight and Adam's two moments
TOKEN_BYTES = 5  # its id and its flags
FILE_BYTES = 1 << 29  # of a checkpoint, that a student gathers before it writes
MAX_BUFFERS = 8  # of one such file each, that a student keeps in host memory


def loading_bytes(memory: MemoryModel) -> float:
    """Return the peak on a student's GPU while the model loads."""
    spec = memory.spec
    parameters = spec.parameters + memory.separate_teacher_parameters
    elements: float
    if memory.resident:
        elements = parameters
    elif offload_device(memory.zero, "param"):
        elements = 0
    else:
        elements = parameters / memory.layout.students
    # Adapters, and a local teacher's copy of the trainable weights, are unsharded until ZeRO-3 takes them.
    if memory.shares_weights_with_teacher or memory.tune.method == "lora":
        elements += trainable_parameters(spec, memory.tune)
    return elements * memory.itemsize


def checkpoint_bytes(memory: MemoryModel) -> int:
    """Return the size of one checkpoint."""
    return CHECKPOINT_BYTES * trainable_parameters(memory.spec, memory.tune)


def checkpoint_buffers(size: int, students: int) -> int:
    """Return how many files of a checkpoint of `size` bytes each student holds at once. Files are not quite full."""
    return min(math.ceil(size / students / FILE_BYTES) + 1, MAX_BUFFERS)


def host_bytes(
    memory: MemoryModel, *, ranks: int, layer_inputs: int, tokens: int, evaluates_during_training: bool
) -> float:
    """Return the peak of a node's host memory.

    Training holds what ZeRO-3 offloads and the checkpoint files that are being written. The export holds the model.

    Args:
        memory: the model and the layout.
        ranks: how many are on the node.
        layer_inputs: the bytes that each student offloads. That memory stays pinned until the process ends.
        tokens: the number of training tokens.
        evaluates_during_training: if so, training and a copy of the model need their memory at the same time.
    """
    students = memory.layout.students
    model = memory.spec.parameters * memory.itemsize
    offloaded = 0
    if offload_device(memory.zero, "optimizer"):
        offloaded += 20 * trainable_parameters(memory.spec, memory.tune)  # with two buffers of gradients
    if offload_device(memory.zero, "param"):
        offloaded += model + memory.separate_teacher_parameters * memory.itemsize
    size = checkpoint_bytes(memory)
    writing = students * checkpoint_buffers(size, students) * min(size, FILE_BYTES)
    training = (offloaded + writing) * min(ranks / students, 1)
    always = TOKEN_BYTES * tokens + layer_inputs * min(ranks, students)
    if evaluates_during_training:
        return always + (training + model)
    # A mixture of experts is unstacked into a copy for saving.
    return always + max(training, model * (2 if memory.spec.architecture.expert_parameters else 1))


def disk_bytes(recipe: Recipe, memory: MemoryModel) -> float:
    """Return the peak size of the output folder. A new checkpoint is complete before an old one is deleted."""
    intervals = [every for every in (recipe.checkpoint.every, recipe.eval.every) if every]
    written = 1 + sum((recipe.steps - 1) // every for every in intervals)
    on_disk = min(written, recipe.checkpoint.keep + 1 + bool(recipe.eval.every))
    return on_disk * checkpoint_bytes(memory) + memory.spec.parameters * memory.itemsize + TOKEN_BYTES * recipe.tokens
