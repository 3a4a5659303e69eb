"""The one place that calls lm-eval."""

import importlib.metadata
import importlib.util
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from linearard_dist.errors import InputError, JobError, first_line
from linearard_dist.hashing import digest, file_hashes

SHORT_LENGTH = 4096
# Shares of right answers, the preferred first. Tasks that generate their answers have no `acc`.
METRICS = ("acc", "exact_match", "acc_norm", "f1", "em")


class Harness:
    def __init__(self, tasks: Sequence[str], folder: Path | None) -> None:
        """Checks that `tasks` exist, in lm-eval or in `folder`."""
        if importlib.util.find_spec("lm_eval") is None:
            raise InputError("these tasks need lm-eval: install the `official` extra")
        from lm_eval.tasks import TaskManager

        self._folder = folder
        self._metadata: dict[str, Any] = {"tokenizer": None}  # read whenever a task is built; an empty one is dropped
        self._manager = TaskManager(include_path=str(folder) if folder else None, metadata=self._metadata)
        if unknown := [task for task in tasks if task not in self._manager.all_tasks]:
            raise InputError(
                f"lm-eval has no task '{unknown[0]}': see `lm-eval ls tasks`, or give its folder with --task-folder "
                "or eval.task_folder"
            )

    def fingerprint(self) -> str:
        """Of the library's version, and of the user's own tasks with the data that lies beside them."""
        paths = sorted(self._folder.glob("*.*")) if self._folder else []
        return digest([importlib.metadata.version("lm_eval"), file_hashes([path for path in paths if path.is_file()])])

    def scores(
        self, model: Any, tokenizer: Any, tasks: Sequence[str], length: int, limit: int | None
    ) -> dict[str, float]:
        """Each task's score, in percent."""
        rows = self._run(model, tokenizer, tasks, length, limit=limit, log_samples=False)["results"]
        return {task: 100 * rows[task][_metric(rows.get(task, {}), task)] for task in tasks}

    def marks(self, model: Any, tokenizer: Any, task: str, length: int) -> list[float]:
        """The mark of each of a task's samples, or of its subtasks', in an order that is the same for every model."""
        outcome, marks = self._run(model, tokenizer, [task], length, log_samples=True), []
        for name, samples in sorted(outcome["samples"].items()):
            metric, _, chosen = _metric(outcome["results"][name], name).partition(",")
            kept = sorted((sample for sample in samples if sample["filter"] == chosen), key=lambda s: s["doc_id"])
            marks += [float(sample[metric]) for sample in kept]
        return marks

    def at_length(
        self, model: Any, tokenizer: Any, tasks: Sequence[str], length: int, limit: int | None
    ) -> dict[str, float]:
        """Each subtask's score on prompts that are made for `length`, in percent."""
        with tempfile.TemporaryDirectory() as folder:
            _save_tokenizer(tokenizer, Path(folder))
            self._metadata.update(tokenizer=folder, max_seq_lengths=[length])
            # RULER's prompts can run past their length, and lm-eval would cut off their start, needle and all.
            outcome = self._run(model, tokenizer, tasks, 2 * length, limit=limit, log_samples=False)
        rows = {task: row for task, row in outcome["results"].items() if task not in outcome.get("groups", ())}
        scores = {task: row.get(f"{length},none", -1) for task, row in rows.items()}  # -1 stands for no samples
        return {task: 100 * score for task, score in scores.items() if isinstance(score, int | float) and score >= 0}

    def _run(self, model: Any, tokenizer: Any, tasks: Sequence[str], max_length: int, **options: Any) -> dict[str, Any]:
        import lm_eval
        from lm_eval.models.huggingface import HFLM

        wrapped = HFLM(model, tokenizer=tokenizer, max_length=max_length, batch_size=1)
        try:
            return lm_eval.simple_evaluate(
                wrapped, tasks=list(tasks), task_manager=self._manager, bootstrap_iters=0, **options
            )
        except OSError as error:
            raise JobError(f"lm-eval could not get the data for {', '.join(tasks)}: {first_line(error)}") from None


def _metric(row: dict[str, Any], task: str) -> str:
    """The key of a task's score: a metric, a comma, and the filter that its replies went through."""
    if keys := [key for metric in METRICS for key in row if key.startswith(f"{metric},")]:
        return keys[0]
    raise InputError(f"lm-eval's task '{task}' reports none of {', '.join(METRICS)}: choose a task that does")


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """RULER loads a tokenizer with `trust_remote_code`. This copy names no code that was not trusted already."""
    tokenizer.save_pretrained(folder)
    if type(tokenizer).__module__.startswith("transformers."):
        path = folder / "tokenizer_config.json"
        config = json.loads(path.read_text(encoding="utf-8"))
        path.write_text(json.dumps({key: value for key, value in config.items() if key != "auto_map"}))
