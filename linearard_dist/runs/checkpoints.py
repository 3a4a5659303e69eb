"""Verifies, loads and prunes checkpoints: whole fp32 tensors in safetensors files, and a manifest of checksums.

A checkpoint does not depend on the layout of ranks. The schedule, the sample position and the dropout seeds are all
functions of the step, so the step stands for them. `checkpoint_writer.py` writes them.
"""

import json
import logging
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import safetensors
from torch import Tensor

from linearard_dist.errors import InputError
from linearard_dist.hashing import digest, file_hashes
from linearard_dist.runs import atomic
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.formats import check_format

FORMAT = 1
_CHECKSUM = "seal"  # the manifest's key for the checksum of its other keys

log = logging.getLogger(__name__)
AddTensor = Callable[[str, str, Tensor], None]  # takes the kind (such as "weight"), the parameter's name and the tensor


class Checkpoint:
    """A checkpoint folder on this machine. Its tensors are read on demand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = RunFolder(path.parent.parent)
        self.manifest = json.loads((path / "manifest.json").read_text())
        check_format(self.manifest, path, FORMAT)
        self.step: int = self.manifest["step"]
        self.steps_in_stage: int = self.manifest["steps_in_stage"]
        self.checksum: str = self.manifest[_CHECKSUM]

    def weight_names(self) -> list[str]:
        """The names of the trained parameters."""
        return [key.removeprefix("weight/") for key in self._files if key.startswith("weight/")]

    def tensor(self, kind: str, name: str) -> Tensor:
        """Return a parameter's "weight", or one of its optimizer states."""
        return self._files[f"{kind}/{name}"].get_tensor(f"{kind}/{name}")

    @cached_property
    def _files(self) -> dict[str, safetensors.safe_open]:
        opened = [safetensors.safe_open(self.path / name, "pt") for name in self.manifest["files"]]
        return {key: file for file in opened for key in file.keys()}  # noqa: SIM118


def load(run: RunFolder, step: int) -> Checkpoint:
    """Return the checkpoint at `step`, which this job has written or verified."""
    return Checkpoint(run.local(run.checkpoint(step)))


def verified(run: RunFolder, path: Path) -> Checkpoint | str:
    """Return the checkpoint at `path` if it matches its checksums, or else what is wrong with it."""
    try:
        checkpoint = Checkpoint(run.local(path))
        if checkpoint.checksum != _checksum(checkpoint.manifest) or path != run.checkpoint(checkpoint.step):
            return "its manifest has been altered"
        if not run.owns(checkpoint.manifest["fingerprints"]):
            raise InputError(f"{path} belongs to a run with another recipe, model or data: move it away")
        expected = checkpoint.manifest["files"]
        for name, found in zip(expected, file_hashes([path / name for name in expected]), strict=True):
            if found != expected[name]:
                return f"{name} does not match its checksum"
    except InputError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return "a file is missing, or its manifest is unreadable"
    return checkpoint


def saved(run: RunFolder) -> list[Path]:
    """Return the folders of the run's checkpoints, oldest first."""
    paths = [path for path in run.checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))


def latest(run: RunFolder, *, set_aside: bool = False) -> Checkpoint | None:
    """Return the newest valid checkpoint. With `set_aside`, newer damaged ones are renamed, to be written again."""
    for path in reversed(saved(run)):
        found = verified(run, path)
        if isinstance(found, Checkpoint):
            return found
        log.warning("checkpoint %s is damaged (%s); falling back to the one before", path, found)
        if set_aside:
            atomic.set_aside(path, f"damaged-{path.name}")
    return None


def prune(run: RunFolder, keep: int, best: int | None = None) -> None:
    """Delete all checkpoints but the `keep` newest, and the one at step `best`."""
    with run.syncing(), atomic.writing(run.checkpoints):
        for old in saved(run)[:-keep]:
            if best is None or old != run.checkpoint(best):
                atomic.remove(old)


def make_manifest(run: RunFolder, step: int, steps_in_stage: int, hashes: dict[str, str]) -> dict[str, object]:
    """Return the manifest of a checkpoint whose files have these `hashes`, by name."""
    manifest = {
        "format": FORMAT,
        "step": step,
        "steps_in_stage": steps_in_stage,
        "fingerprints": run.read_manifest()["fingerprints"],
        "files": dict(sorted(hashes.items())),
    }
    return manifest | {_CHECKSUM: _checksum(manifest)}


def _checksum(manifest: dict[str, object]) -> str:
    return digest({key: value for key, value in manifest.items() if key != _CHECKSUM})
