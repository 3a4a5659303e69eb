"""A run's output folder: where things lie, who may write there, and whether it belongs to this recipe."""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import json
import platform
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import linearard_dist
from linearard_dist.config.reader import dump_recipe, load_recipe
from linearard_dist.config.schema import Recipe
from linearard_dist.errors import InputError
from linearard_dist.runs import atomic

FORMAT = 1
LOCK_SECONDS = 3  # the lock of a job that has just been killed takes a moment to go
LIBRARIES = ("torch", "triton", "transformers", "deepspeed", "peft", "datasets", "ray")
# These say how and where a run is carried out. The model and the data are compared by content instead of by path.
_FREE_TO_CHANGE: dict[str, Any] = {
    **dict.fromkeys(("model", "output", "data", "parallel", "memory", "deepspeed", "attention"), True),
    **dict.fromkeys(("checkpoint", "eval", "wandb", "trust_remote_code"), True),
    "stages": {"__all__": {"micro_batch": True, "mix": {"__all__": {"micro_batch"}}}},
}


def _identity(recipe: Recipe) -> dict[str, Any]:
    """By dotted key. Defaults are left out, so that a key that a later release adds changes nothing."""

    def flatten(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict | list) and value:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from flatten(f"{prefix}{key}.", item)
        else:
            yield prefix.rstrip("."), value

    return dict(flatten("", recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE, exclude_defaults=True)))


def check_format(document: dict[str, Any], path: Path) -> None:
    if document["format"] > FORMAT:
        raise InputError(f"{path} has format {document['format']}, and this release reads up to {FORMAT}: upgrade")


def _versions() -> dict[str, str]:
    found = {"linearard_dist": linearard_dist.__version__, "python": platform.python_version()}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.manifest = self.path / "run.json"
        self.recipe = self.path / "recipe.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.evaluation = self.path / "eval.json"
        self.report = self.path / "report.html"
        self.tokens = self.path / "tokens.npy"
        self.held_out = self.path / "held_out.npy"
        self._job = self.path / "job.json"
        self._lock = self.path / ".lock"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06d}"

    def read_manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads(self.manifest.read_text())
            check_format(manifest, self.manifest)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{self.path} is not a run folder: its run.json is missing or damaged") from None
        return manifest

    def read_recipe(self, overrides: tuple[str, ...] = ()) -> Recipe:
        self.read_manifest()
        return load_recipe(self.recipe, overrides)

    def load_tokens(self) -> np.ndarray:
        return np.load(self.tokens, mmap_mode="r")

    def load_held_out(self) -> np.ndarray:
        return np.load(self.held_out)

    def has_progress(self) -> bool:
        logged = self.metrics.exists() and self.metrics.stat().st_size > 0
        return logged or self.model.exists() or any(self.checkpoints.glob("step-*"))

    def check_recipe(self, recipe: Recipe) -> None:
        """Refuse a folder that holds someone else's files, or steps of another recipe."""
        if not self.manifest.exists():
            ours = (self.recipe, self.metrics, self.checkpoints, self.model, self.evaluation, self.report, self.tokens)
            for taken in (path for path in ours if path.exists()):
                raise InputError(f"output: {taken} exists and is not part of a run: choose another folder")
        elif self.has_progress():
            before, now = _identity(self.read_recipe()), _identity(recipe)
            changes = [
                f"{key} was {before.get(key, 'the default')}, now {now.get(key, 'the default')}"
                for key in sorted(before.keys() | now.keys())
                if before.get(key) != now.get(key)
            ]
            if changes:
                raise InputError(
                    f"output: {self.path} holds a run of another recipe ({'; '.join(changes[:3])}). "
                    "Choose another output, or undo the change to resume"
                )

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.touch()
        except OSError as error:
            raise InputError(f"output: cannot write to {self.path} ({error.strerror}): choose another folder") from None

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """The operating system drops the lock with the process, so a crash leaves none behind."""
        self.create()
        with self._lock.open("a") as file:
            deadline = time.monotonic() + LOCK_SECONDS
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    if time.monotonic() < deadline:
                        time.sleep(0.1)
                        continue
                    raise InputError(
                        f"output: another job is running in {self.path} (see job.json): wait, or choose another output"
                    ) from None
                except OSError:
                    print(
                        f"Warning: {self.path} has no file locks, so a second job there goes unnoticed", file=sys.stderr
                    )
                break
            yield

    def begin(self, recipe: Recipe, contents: dict[str, str], dtype: str) -> None:
        """Start or continue the run. `contents` are the fingerprints of the data and the base model."""
        self.check_recipe(recipe)
        if self.has_progress():
            before = self.read_manifest()["fingerprints"]
            for what in (what for what in contents if contents[what] != before[what]):
                raise InputError(
                    f"{what}: this is not the {what} that the run in {self.path} began with. "
                    f"Choose another output, or restore the {what} to resume"
                )
        else:
            self.evaluation.unlink(missing_ok=True)  # it may describe a recipe that never took a step
        identity = hashlib.sha256(json.dumps(_identity(recipe), sort_keys=True).encode()).hexdigest()
        fingerprints = {"recipe": identity, **contents}
        atomic.write_json(self.manifest, {"format": FORMAT, "fingerprints": fingerprints, "dtype": dtype})
        if Path(recipe.model).is_dir():  # so that `export` and `eval` find it from any directory
            recipe = recipe.model_copy(update={"model": str(Path(recipe.model).absolute())})
        atomic.write_text(self.recipe, dump_recipe(recipe))
        atomic.write_json(self.path / "versions.json", _versions())

    def announce(self, job: str, roster: list[dict[str, Any]]) -> None:
        atomic.write_json(self._job, {"job": job, "ranks": roster})

    def job_name(self) -> str | None:
        try:
            return json.loads(self._job.read_text())["job"]
        except (OSError, ValueError):
            return None
