"""Checkpoints that know nothing of the layout: whole fp32 tensors in safetensors files, and a manifest of checksums.

The schedule, the sample position and the dropout seeds are all functions of the step, so the step stands for them.
"""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from linearard_dist import progress
from linearard_dist.errors import InputError, JobError
from linearard_dist.hashing import digest, file_hashes
from linearard_dist.runs import atomic
from linearard_dist.runs.folder import RunFolder, check_format

FORMAT = 1
FILE_BYTES = 1 << 29

log = logging.getLogger(__name__)
AddTensor = Callable[[str, str, Tensor], None]  # of a kind and a name


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path, self.run = path, RunFolder(path.parent.parent)
        self.manifest = json.loads((path / "manifest.json").read_text())
        check_format(self.manifest, path, FORMAT)
        self.step: int = self.manifest["step"]
        self.steps_in_stage: int = self.manifest["steps_in_stage"]
        self.seal: str = self.manifest["seal"]

    @cached_property
    def _files(self) -> dict[str, safetensors.safe_open]:
        opened = [safetensors.safe_open(self.path / name, "pt") for name in self.manifest["files"]]
        return {key: file for file in opened for key in file.keys()}  # noqa: SIM118

    def weight_names(self) -> list[str]:
        return [key.removeprefix("weight/") for key in self._files if key.startswith("weight/")]

    def tensor(self, kind: str, name: str) -> Tensor:
        return self._files[f"{kind}/{name}"].get_tensor(f"{kind}/{name}")


def _seal(manifest: dict[str, object]) -> str:
    return digest({key: value for key, value in manifest.items() if key != "seal"})


def verified(run: RunFolder, path: Path) -> Checkpoint | str:
    """The checkpoint, or what is wrong with it."""
    try:
        checkpoint = Checkpoint(path)
        manifest, files = checkpoint.manifest, checkpoint.manifest["files"]
        if checkpoint.seal != _seal(manifest) or path != run.checkpoint(checkpoint.step):
            return "its manifest has been altered"
        if not run.has_had(manifest["fingerprints"]):
            raise InputError(f"{path} belongs to a run with another recipe, model or data: move it away")
        for name, found in zip(files, file_hashes([path / name for name in files]), strict=True):
            if found != files[name]:
                return f"{name} does not match its checksum"
    except InputError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return "a file is missing, or its manifest is unreadable"
    return checkpoint


def saved(run: RunFolder) -> list[Path]:
    """Oldest first."""
    paths = [path for path in run.checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))


def latest(run: RunFolder, *, set_aside: bool = False) -> Checkpoint | None:
    """The newest sound checkpoint. With `set_aside`, newer damaged ones are renamed, to be written again."""
    for path in reversed(saved(run)):
        found = verified(run, path)
        if isinstance(found, Checkpoint):
            return found
        log.warning("checkpoint %s is damaged (%s); falling back to the one before", path, found)
        if set_aside:
            atomic.set_aside(path, f"damaged-{path.name}")
    return None


@contextlib.contextmanager
def writing(run: RunFolder, step: int, steps_in_stage: int) -> Iterator[AddTensor]:
    """Gives a function that adds a tensor. The checkpoint appears at the end, whole and finite or not at all."""
    files: dict[str, str] = {}
    held: dict[str, Tensor] = {}

    def write_held() -> None:
        name, content = f"state-{len(files):05d}.safetensors", safetensors.torch.save(held)
        (draft / name).write_bytes(content)
        files[name] = hashlib.sha256(content).hexdigest()
        held.clear()

    def add(kind: str, name: str, tensor: Tensor) -> None:
        if kind == "weight" and not tensor.isfinite().all():
            raise JobError(
                f"step {step}: the update made {name} non-finite. Earlier checkpoints are intact. "
                "In a new output, try a lower lr"
            )
        held[f"{kind}/{name}"] = tensor.detach().cpu()
        phase.advance(tensor.nbytes / 2**20)
        if sum(each.nbytes for each in held.values()) >= FILE_BYTES:
            write_held()

    with (
        progress.phase("Writing a checkpoint", unit="MiB", quiet=True) as phase,
        atomic.replacing(run.checkpoint(step)) as draft,
    ):
        for leftover in run.checkpoints.glob(".*.partial"):
            atomic.remove(leftover)
        draft.mkdir()
        yield add
        if held:
            write_held()
        manifest = {
            "format": FORMAT,
            "step": step,
            "steps_in_stage": steps_in_stage,
            "fingerprints": run.read_manifest()["fingerprints"],
            "files": files,
        }
        (draft / "manifest.json").write_text(json.dumps(manifest | {"seal": _seal(manifest)}, indent=1))


def prune(run: RunFolder, keep: int, best: int | None = None) -> None:
    """Leave the `keep` newest, and the one at step `best`."""
    with atomic.writing(run.checkpoints):
        for old in saved(run)[:-keep]:
            if best is None or old != run.checkpoint(best):
                atomic.remove(old)
