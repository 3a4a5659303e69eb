"""The Python API. Each call does what the command of its name does, and raises where that exits.

The work happens in a process of its own, so a call leaves no GPU memory, modules or settings behind. Progress goes to
the console, or to the `linearard_dist` logger if the program has set that up.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from linearard_dist import logs
from linearard_dist.actions import TargetArguments
from linearard_dist.config.evaluation import Eval
from linearard_dist.config.names import name_corpora
from linearard_dist.config.reader import RecipeSource, validate
from linearard_dist.errors import InputError
from linearard_dist.extend.request import extend_keys, load_request
from linearard_dist.launchers import local, process
from linearard_dist.runs.bucket import open_run
from linearard_dist.runs.folder import local_path
from linearard_dist.runs.history import read_metrics
from linearard_dist.runs.status import Status, has_status, read_status
from linearard_dist.storage import is_bucket

Location = str | os.PathLike[str]


class Run:
    """A run, in a folder or a bucket. Every property reads it anew, so it can be watched while a job writes there."""

    def __init__(self, path: Location) -> None:
        location = _location(path)
        self._path = location if is_bucket(location) else Path(location).absolute()
        run = open_run(self._path)
        if run.manifest.exists() or not has_status(run):
            run.read_manifest()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def path(self) -> Path | str:
        """The folder, or the URL."""
        return self._path

    @property
    def model(self) -> Path:
        """The Hugging Face folder that holds the result once the run is done. From a bucket, a downloaded copy."""
        run = open_run(self._path)
        with logs.console_logging():
            return run.local(run.model)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The metrics of each step so far."""
        return read_metrics(open_run(self._path))

    @property
    def evaluation(self) -> dict[str, Any] | None:
        """The content of eval.json, if there is one."""
        path = open_run(self._path).evaluation
        if not path.exists():
            return None
        try:
            return json.loads(path.read_bytes())
        except ValueError:
            raise InputError(f"{path} is damaged: evaluate the run again") from None

    @property
    def status(self) -> Status:
        """What `linearard status --json` prints."""
        return read_status(open_run(self._path))


def _location(place: Location) -> str:
    """A folder, or a URL in a bucket. Any other URL is refused."""
    name = os.fspath(place)
    return name.rstrip("/") if is_bucket(name) else str(local_path(name))


def _call(action: str, *arguments: Any) -> Any:
    with logs.console_logging():
        return process.call(f"linearard_dist.actions:{action}", *arguments)


def _strings(given: Location | Sequence[Location]) -> list[str]:
    if isinstance(given, str | os.PathLike):
        return [os.fspath(given)]
    return [os.fspath(item) for item in given]


def _task_overrides(task: Location | Sequence[Location]) -> list[str]:
    files = name_corpora(_strings(task), "--task")
    return [f"eval.task_files.{name}={json.dumps(path, ensure_ascii=False)}" for name, path in files.items()]


def train(recipe: RecipeSource, *overrides: str) -> Run:
    """Run a recipe, or resume it, and return the finished run. Inside a Ray job, it runs on that cluster.

    Args:
        recipe: a YAML file, a built-in name, or a recipe's keys as a dict.
        overrides: such as "stages.0.steps=3".
    """
    request = load_request(recipe, overrides)
    local.train(request)
    return Run(request.output)


def extend(
    model: Location,
    *overrides: str,
    to: int | str | None = None,
    teacher: Location | None = None,
    data: Location | Sequence[Location] = (),
    task: Location | Sequence[Location] = (),
    tokens: int | str | None = None,
    output: Location | None = None,
    dry_run: bool = False,
    gpus: int | None = None,
    gpus_per_node: int = 8,
    gpu_gib: float = 80,
) -> Any:
    """Take a model to `to` tokens with the automatic recipe, or resume that, and return the finished `Run`.

    Args:
        model: a Hub id or a Hugging Face folder.
        overrides: further keys of the recipe, such as "seed=1".
        to: the length to reach, such as "32k" or "4x". Without it, `model` is repaired at the length that it states.
        teacher: a separate teacher with the same vocabulary. Without `to`, the original that `model` was made from.
        data: corpora of equal weight, each as "[NAME=]SOURCE".
        task: files of your own prompts with answers, to judge the result by, each as "[NAME=]FILE".
        tokens: how many to train on at most. The default is "4M".
        output: the run folder. The default is runs/MODEL-LENGTH, or runs/MODEL-repaired.
        dry_run: train nothing, and return what `plan` returns for `gpus`, `gpus_per_node` and `gpu_gib`.
    """
    keys = extend_keys(model, to, teacher, _strings(data), tokens, output)
    overrides = (*overrides, *_task_overrides(task))
    if dry_run:
        return plan(keys, *overrides, gpus=gpus, gpus_per_node=gpus_per_node, gpu_gib=gpu_gib)
    if (gpus, gpus_per_node, gpu_gib) != (None, 8, 80):
        raise InputError("--gpus, --gpus-per-node and --gpu-gib go with --dry-run. A job's size is set by `parallel`")
    return train(keys, *overrides)


def plan(
    recipe: RecipeSource, *overrides: str, gpus: int | None = None, gpus_per_node: int = 8, gpu_gib: float = 80
) -> dict[str, Any]:
    """Check a recipe and show what it would do, with no GPU or weights. With `gpus`, as a job on that many would.

    Returns:
        `fits`, `teachers`, `students`, `sequence`, `student_gib`, `teacher_gib`, `hours`, `total_hours`,
        `eval_replicas`, `host_gib`, `disk_gib` and `warnings`.
    """
    if not (gpus is None or gpus >= 1) or gpus_per_node < 1 or not 1 <= gpu_gib < 1e6:
        raise InputError(
            f"--gpus, --gpus-per-node and --gpu-gib must each be at least 1, and are {gpus}, {gpus_per_node}, {gpu_gib}"
        )
    return _call("plan", load_request(recipe, overrides), gpus, gpus_per_node, gpu_gib)


def evaluate(
    model: Location,
    *overrides: str,
    teacher: Location | None = None,
    data: Location | Sequence[Location] = (),
    column: str | None = None,
    task: Location | Sequence[Location] = (),
    output: Location | None = None,
    trust_remote_code: bool = False,
    official: bool = False,
    short_tasks: Sequence[str] | None = None,
    long_tasks: Sequence[str] | None = None,
    task_folder: Location | None = None,
) -> dict[str, Any]:
    """Measure a run, a Hugging Face folder or a Hub model, and write a report. Returns the content of eval.json.

    Args:
        overrides: keys of a recipe's `eval` section, such as "samples=50".
        data: held-out text, each as "[NAME=]SOURCE".
        task: files of your own prompts with answers, each as "[NAME=]FILE".
        official: run lm-eval's tasks instead, and return the content of official.json.
    """
    keys = [override.removeprefix("eval.") for override in (*overrides, *_task_overrides(task))]
    settings = validate(Eval, {}, keys)
    if not official and (short_tasks, long_tasks, task_folder) != (None, None, None):
        raise InputError("--short-tasks, --long-tasks and --task-folder go with --official")
    target = TargetArguments(
        model=os.fspath(model),
        teacher=os.fspath(teacher) if teacher else None,
        output=_location(output) if output else None,
        trust_remote_code=trust_remote_code,
    )
    if not official:
        return _call("evaluate", target, keys, _strings(data), column)
    short = None if short_tasks is None else _strings(short_tasks)
    long = None if long_tasks is None else _strings(long_tasks)
    return _call("evaluate_official", target, short, long, settings, task_folder and Path(task_folder))


def export(
    run: Location,
    *,
    step: int | None = None,
    output: Location | None = None,
    adapter: bool = False,
    base: Location | None = None,
    dtype: str | None = None,
) -> Path | str:
    """Write a model, or a LoRA adapter, from the checkpoint at `step` or the latest one. Returns its folder or URL.

    Args:
        base: where the base model is now, if it has moved.
        dtype: "bfloat16", "float16" or "float32". By default, that of the base model's weights.
    """
    Run(run)  # refuses what is no run before a process is started
    return _call("export", _location(run), step, output and _location(output), adapter, base and os.fspath(base), dtype)
