"""`RunFolder`: the layout of a run's output folder, its manifest (run.json), and its lock."""

import contextlib
import importlib.metadata
import json
import platform
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

import linearard_dist
from linearard_dist.config.reader import dump_recipe, load_recipe
from linearard_dist.config.schema import Recipe
from linearard_dist.errors import InputError
from linearard_dist.runs import atomic, export_manifest, identity, migrate
from linearard_dist.runs.export_manifest import ExportManifest
from linearard_dist.runs.formats import check_format

FORMAT = 3  # of run.json
LAUNCH_STATUS = ".launch.json"
LOCK_SECONDS = 3  # the lock of a job that has just been killed takes a moment to go
LIBRARIES = ("torch", "triton", "transformers", "deepspeed", "peft", "datasets", "ray")
# What a job would overwrite, or take for its own. It only adds files to sampled/ and tensorboard/.
_RESERVED_NAMES = {
    *("recipe.yaml", "request.yaml", "versions.json", "job.json", "status.json", "run.log", "metrics.jsonl"),
    *("text.json", "tokens.npy", "marks.npy", "held_out.npy", "held_out.marks.npy", "held_out.json"),
    *("checkpoints", "model", "eval.json", "report.html", "wandb-id", "eval-files"),
}


def local_path(path: str | Path) -> Path:
    """Return `path` with `~` expanded. Raises InputError for a URL."""
    if re.match(r"[a-z][a-z0-9+]+:/", str(path), re.IGNORECASE):
        raise InputError(f"output: {path} is neither a folder nor in a bucket (s3://, gs://, az://)")
    return Path(path).expanduser()


def versions() -> dict[str, str]:
    """Return the versions of this package, of Python and of the installed `LIBRARIES`."""
    found = {"linearard_dist": linearard_dist.__version__, "python": platform.python_version()}
    for name in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


class RunFolder:
    """A run on a file system that all ranks share. `bucket.BucketRun` has the same interface for a run in a bucket.

    The attributes are local paths. The small records (run.json, the recipes, the status, the metrics, eval.json) are
    always there. Read larger files through `local`, and write within `syncing`.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = local_path(path)
        self.location = str(self.path)  # the folder or the URL, for messages
        self.manifest = self.path / "run.json"
        self.recipe = self.path / "recipe.yaml"
        self.request = self.path / "request.yaml"
        self.synthetic = self.path / "sampled"
        self.status = self.path / "status.json"
        self.log = self.path / "run.log"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.evaluation = self.path / "eval.json"
        self.eval_files = self.path / "eval-files"
        self.report = self.path / "report.html"
        self.tokens = self.path / "tokens.npy"
        self.job = self.path / "job.json"
        self._lock = self.path / ".lock"

    def checkpoint(self, step: int) -> Path:
        """The folder of the checkpoint at `step`."""
        return self.checkpoints / f"step-{step:06d}"

    # Storage. A run in a bucket overrides these.

    def address(self, path: Path) -> str:
        """Return where the user finds one of the run's files: its path, or its URL."""
        return str(path)

    def local(self, path: Path) -> Path:
        """Return `path`, a file or a folder of the run, once it is up to date on this machine."""
        return path

    @contextlib.contextmanager
    def syncing(self) -> Iterator[None]:
        """What the block writes, renames or deletes in the folder is durable once the block has ended."""
        yield

    def names(self) -> set[str]:
        """Return the names of the files and folders directly in the run's folder."""
        return {path.name for path in self.path.glob("*")}

    def sizes(self, folder: Path) -> dict[str, int]:
        """Return the size of each file under one of the run's folders, without reading any."""
        return {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}

    def write_checkpoint_file(self, path: Path, content: list[memoryview]) -> None:
        """Write one file of a checkpoint, from any student. It stays hidden until the checkpoint is whole."""
        staging = atomic.temporary_path(path.parent)
        staging.mkdir(exist_ok=True)
        atomic.write_in_chunks(staging / path.name, content)

    def read_launch_status(self) -> bytes:
        """Return what `write_launch_status` stored last. Raises FileNotFoundError if there is nothing."""
        return (self.path / LAUNCH_STATUS).read_bytes()

    def write_launch_status(self, content: bytes | None) -> None:
        """Replace the launch status, or with None delete it. Any process may, without the lock."""
        path = self.path / LAUNCH_STATUS
        if content is None:
            path.unlink(missing_ok=True)
            return
        self.path.mkdir(parents=True, exist_ok=True)
        temporary = path.with_suffix(f".{secrets.token_hex(4)}.partial")
        temporary.write_bytes(content)
        temporary.replace(path)

    def leased(self, launcher_id: str) -> contextlib.AbstractContextManager[None]:
        """Keep out the jobs on other machines, where `lock` cannot reach them."""
        return contextlib.nullcontext()

    def release(self) -> None:
        """End the lease, with the logs as they stand."""

    def discard_mirror(self) -> None:
        """Delete the local files if they are only a copy."""

    # Reading.

    def is_run(self) -> bool:
        """Whether the folder has a run.json that a job wrote. Other programs use that name too."""
        try:
            manifest = json.loads(self.manifest.read_bytes())
        except (OSError, ValueError):
            return False
        return isinstance(manifest, dict) and {"format", "fingerprints"} <= manifest.keys()

    def read_manifest(self) -> dict[str, Any]:
        """Return the content of run.json: `fingerprints`, the `earlier` ones, and the `dtype` of training.

        `appended_to` has the fingerprints of the shorter recipes that the present one grew from.
        `export_dtype` is None if exports have the type of the base model's weights.
        """
        try:
            manifest = json.loads(self.manifest.read_text())
            check_format(manifest, self.manifest, FORMAT)
            return migrate.upgrade_run_manifest(manifest, self.path)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{self.location} is not a run folder: its run.json is missing or damaged") from None

    def read_recipe(self) -> Recipe:
        """Return the resolved recipe of the run's latest start."""
        self.read_manifest()
        return load_recipe(self.recipe)

    def read_export_manifest(self) -> ExportManifest | None:
        """Return the manifest of `model/`, or None if there is none."""
        return export_manifest.read(self.model) or migrate.infer_export_manifest(self.path)

    def result_manifest(self, steps: int) -> ExportManifest | str:
        """Return the manifest of `model/` if that was exported from this run at step `steps`, or else the reason."""
        manifest = self.read_export_manifest()
        if manifest is None:
            return f"it has no {export_manifest.NAME}, so it is not known to come from this run"
        if not self.owns(manifest.run):
            return "it comes from another run"
        if manifest.step != steps:
            return f"it holds step {manifest.step} of {steps}"
        return manifest

    def owns(self, fingerprints: dict[str, str]) -> bool:
        """Whether a checkpoint or an export with these fingerprints comes from any start of this run."""
        manifest = self.read_manifest()
        return fingerprints in (manifest["fingerprints"], *manifest["earlier"])

    def has_progress(self) -> bool:
        """Whether the folder holds any training that a new start would have to continue."""
        logged = self.metrics.exists() and self.metrics.stat().st_size > 0
        return logged or self.model.exists() or any(self.checkpoints.glob("step-*"))

    def frozen_stages(self, recipe: Recipe) -> int | None:
        """Return how many stages of `recipe` may no longer change, or None if it does not continue this run.

        The stages that one start added are frozen together, since their tokens are drawn together. Appended ones are
        frozen only once a checkpoint or the export has reached the first of them.
        """
        manifest = self.read_manifest()
        saved_step = self._last_saved_step()
        for count in range(1, len(recipe.stages) + 1):
            shortened = identity.first_stages(recipe, count)
            fingerprint = identity.fingerprint(shortened)
            if fingerprint == manifest["fingerprints"]["recipe"]:
                return count
            if fingerprint in manifest["appended_to"] and shortened.steps >= saved_step:
                return count
        return None

    def _last_saved_step(self) -> int:
        numbers = [path.name.removeprefix("step-") for path in self.checkpoints.glob("step-*")]
        steps = [int(number) for number in numbers if number.isdecimal()]
        if export := self.read_export_manifest():
            steps.append(export.step)
        return max(steps, default=0)

    def shows_job(self, job_id: str) -> bool:
        """Whether this machine sees the records that the job with this id wrote at its start."""
        for path in (self.manifest, self.recipe, self.job):
            self.local(path)
        return self.read_job().get("job") == job_id

    def read_job(self) -> dict[str, Any]:
        """Return the content of job.json, or nothing if it cannot be read."""
        try:
            return json.loads(self.job.read_text())
        except (OSError, ValueError):
            return {}

    # Checking.

    def check_usable(self) -> None:
        """Raise InputError if the folder is no run, and has files that a run would overwrite."""
        if self.is_run():
            return
        if self.manifest.exists():
            raise InputError(
                f"output: {self.address(self.manifest)} is damaged, or is not part of a run: choose another folder"
            )
        if taken := self.names() & _RESERVED_NAMES:
            path = self.path / min(taken)
            raise InputError(f"output: {self.address(path)} exists and is not part of a run: choose another folder")

    def check_recipe(self, recipe: Recipe) -> None:
        """Raise InputError unless `recipe` may start a run here, or continues the one that is here."""
        self.check_usable()
        if not self.has_progress() or self.frozen_stages(recipe):
            return
        begun = self.read_recipe()
        frozen = identity.first_stages(begun, self.frozen_stages(begun) or len(begun.stages))
        raise self.other_recipe_error(identity.changes(frozen, recipe) or [f"its {self.recipe.name} has been edited"])

    def other_recipe_error(self, changes: list[str]) -> InputError:
        """The refusal of a start that would change the run's training in these ways."""
        return InputError(
            f"output: {self.location} holds a run of another recipe ({'; '.join(changes[:3])}). "
            "Choose another output, or undo the change to resume. To train on, append a stage"
        )

    # Writing.

    def create(self) -> None:
        """Make the folder. Raises InputError if it cannot be written to."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.touch()
        except OSError as error:
            raise InputError(f"output: cannot write to {self.path} ({error.strerror}): choose another folder") from None

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other jobs out. The operating system drops the lock with the process, so a crash leaves none behind."""
        self.create()
        try:
            held = filelock.FileLock(self._lock).acquire(LOCK_SECONDS)
        except filelock.Timeout:
            raise InputError(
                f"output: another job is running in {self.path} (see job.json): wait, or choose another output"
            ) from None
        with held:
            yield

    def record_start(
        self,
        recipe: Recipe,
        data_fingerprint: str,
        model_fingerprint: str,
        dtype: str,
        teacher_fingerprint: str | None = None,
    ) -> None:
        """Write run.json, recipe.yaml and versions.json, for a start whose data and models the caller has checked.

        Call it before writing any other file: without run.json, the next start would take that for the user's.
        Without a `teacher_fingerprint`, a recipe that has a separate teacher keeps the one that is recorded.
        """
        fingerprints = {"recipe": identity.fingerprint(recipe), "data": data_fingerprint, "model": model_fingerprint}
        if recipe.teacher:
            fingerprints["teacher"] = teacher_fingerprint or self.read_manifest()["fingerprints"]["teacher"]
        manifest = {"format": FORMAT, "fingerprints": fingerprints, "earlier": [], "appended_to": [], "dtype": dtype}
        manifest["export_dtype"] = None
        if self.has_progress():
            before = self.read_manifest()
            manifest["export_dtype"] = before["export_dtype"]
            starts = [*before["earlier"], before["fingerprints"]]
            manifest["earlier"] = [entry for entry in starts if entry != fingerprints]
            recipes = {*before["appended_to"], before["fingerprints"]["recipe"]} - {fingerprints["recipe"]}
            manifest["appended_to"] = sorted(shorter for shorter in recipes if identity.continues(recipe, shorter))
        atomic.write_json(self.manifest, manifest)
        for key, model in recipe.model_dump(include={"model", "teacher"}, exclude_none=True).items():
            if Path(model).is_dir():  # so that `export` and `eval` find it from any directory
                recipe = recipe.model_copy(update={key: str(Path(model).absolute())})
        atomic.write_text(self.recipe, dump_recipe(recipe))
        atomic.write_json(self.path / "versions.json", versions())

    def record_job(self, job_id: str, ranks: list[dict[str, Any]], ray_job: str | None) -> None:
        """Write job.json, with each rank's role, host and process id, and the id of the Ray submission."""
        atomic.write_json(self.job, {"job": job_id, "ranks": ranks, "ray_job": ray_job})
