"""Collates samples into the tensors that the forward pass and the losses take."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from linearard_dist.data.samples import Sample
from linearard_dist.losses.base import Labels
from linearard_dist.models.positions import Positions
from linearard_dist.ops.documents import Documents
from linearard_dist.ops.elementwise import Angles
from linearard_dist.parallel.shard import Tap


class Inputs(NamedTuple):
    """What a student needs of one micro-batch."""

    samples: list[Sample]
    teacher_samples: list[Sample]  # the same, or none if its loss needs no teacher
    labels: Labels
    positions: Positions
    weight: float  # of its loss


def stack_on_device(arrays: list[np.ndarray], device: torch.device) -> Tensor:
    """Stack arrays along a new first dimension, and copy them to `device` without waiting for its queued work."""
    tensor = torch.from_numpy(np.stack(arrays))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor


def documents_of(samples: list[Sample], device: torch.device) -> Documents | None:
    """Return the samples' document boundaries, or None if each sample is one document."""
    return Documents.from_starts([sample.starts for sample in samples], len(samples[0].tokens), device)


def labels_of(samples: list[Sample], tokens: slice, count: int, device: torch.device) -> Labels:
    """Return the next-token labels of this rank's tokens.

    Args:
        samples: the micro-batch.
        tokens: the positions of each sample that this rank holds.
        count: the number of labels in the whole batch, which the cross-entropy is divided by.
        device: where the tensors are put.
    """

    def shifted(arrays: list[np.ndarray]) -> Tensor:
        return stack_on_device([np.pad(array[1:], (0, 1))[tokens] for array in arrays], device)

    answers = [sample.answers for sample in samples if sample.answers is not None]
    return Labels(
        ids=shifted([sample.tokens for sample in samples]),
        weights=shifted([sample.weights for sample in samples]),
        kd_mask=~shifted(answers) if answers else None,  # the teacher may not know a drill's answer
        count=count,
    )


def joined_positions(parts: list[Inputs], device: torch.device) -> Positions:
    """Return the student's positions for a pass that holds the rows of these micro-batches, in this order."""
    if len(parts) == 1:
        return parts[0].positions
    rows = [len(part.samples) for part in parts]
    own = [part.positions for part in parts]
    tap_angles = None
    if any(positions.tap_angles for positions in own):
        tap_angles = _joined_angles([positions.tap_angles or positions.angles for positions in own], rows)
    local = [positions.local.angles for positions in own if positions.local]
    return Positions(
        angles=_joined_angles([positions.angles for positions in own], rows),
        tap_angles=tap_angles,
        documents=documents_of([sample for part in parts for sample in part.samples], device),
        local=Positions(_joined_angles(local, rows)) if local else None,
    )


def _joined_angles(parts: list[Angles], rows: list[int]) -> Angles:
    cos = [angles.cos.expand(count, -1, -1, -1) for angles, count in zip(parts, rows, strict=True)]
    sin = [angles.sin.expand(count, -1, -1, -1) for angles, count in zip(parts, rows, strict=True)]
    return Angles(torch.cat(cos), torch.cat(sin))


def split_rows(taps: dict[Tap, Tensor], rows: list[int]) -> list[dict[Tap, Tensor]]:
    """Split the taps of a pass into those of its micro-batches, which have so many `rows`."""
    if len(rows) == 1:  # the backward pass of a split would copy each gradient
        return [taps]
    pieces = {tap: tensor.split(rows) for tap, tensor in taps.items()}
    return [{tap: pieces[tap][number] for tap in taps} for number in range(len(rows))]
