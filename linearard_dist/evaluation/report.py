"""Writes report.html: one page that needs no network, for one run or several. It is safe to pass on.

It holds no local path. The user's own prompts, and the replies to them, are shown only on request.
"""

import base64
import io
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from linearard_dist.evaluation import plots, results
from linearard_dist.evaluation.next_step import without_path
from linearard_dist.models.spec import read_student_spec
from linearard_dist.runs import atomic, gate_format
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.history import read_metrics
from linearard_dist.runs.model_card import public_name, write_card

TEMPLATE = Path(__file__).with_name("report.html.j2")

log = logging.getLogger(__name__)


def write_report(folders: Sequence[Path], output: Path, show_text: bool = False) -> None:
    """Write the page `output` for `folders`, each of which holds an eval.json."""
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [
            f"{number}: {folder.resolve().parent.name}/{folder.resolve().name}"
            for number, folder in enumerate(folders, 1)
        ]
    runs = [_section(RunFolder(folder), name, show_text) for folder, name in zip(folders, names, strict=True)]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.from_string(TEMPLATE.read_text(encoding="utf-8"))
    atomic.write_text(output, page.render(runs=runs, comparison=_comparison(runs) if len(runs) > 1 else None))


def publish(folder: RunFolder, evaluation: results.Results, show_text: bool) -> None:
    """Put a finished evaluation into the report, the log, and the card of the run's model."""
    write_report([folder.path], folder.report, show_text)
    if "trained" in evaluation["models"] and folder.manifest.exists():
        recipe = folder.read_recipe()
        write_card(folder.model, recipe, read_student_spec(recipe), recipe.steps, evaluation)
    log.info("\n%s\nReport: %s", gate_format.terminal_text(evaluation), folder.address(folder.report))


def _section(run: RunFolder, name: str, show_text: bool) -> dict[str, Any]:
    evaluation = results.read(run.evaluation)
    metrics = read_metrics(run)
    recipe = run.read_recipe() if run.manifest.exists() else None
    return {
        "name": name,
        "results": evaluation,
        "recipe": recipe,
        "base": recipe and public_name(recipe.model),
        "teacher": recipe and recipe.teacher and public_name(recipe.teacher),
        "headline": gate_format.headline(evaluation),
        "summary": gate_format.summary(evaluation),
        "legend": gate_format.legend(evaluation),
        "rows": gate_format.rows(evaluation["gates"] + evaluation["metrics"]),
        "advice": [(labels, without_path(text)) for labels, text in gate_format.advice(evaluation["gates"])],
        "descriptions": gate_format.descriptions(evaluation["gates"] + evaluation["metrics"]),
        "data": gate_format.data_lines(evaluation),
        "replies": list(_replies(evaluation, show_text)),
        "by_length": _inline(plots.scores_by_length(evaluation)),
        "losses": _inline(plots.loss_curves(metrics)),
        "progress": _inline(plots.gate_curves(metrics)),
    }


def _replies(evaluation: results.Results, show_text: bool) -> Iterator[dict[str, Any]]:
    """The prompts that the models' records hold, the long ones first, each with the reply of every model."""

    def place(record: dict[str, Any]) -> tuple[Any, ...]:
        return record.get("measure"), record.get("length"), record.get("corpus"), record["index"]

    by_model = {
        role: {
            place(record): record for records in model["measures"].values() for record in records if "reply" in record
        }
        for role, model in evaluation["models"].items()
    }
    first = next(iter(by_model.values()))
    prompts = [record for record in first.values() if "question" in record or "messages" in record]
    for prompt in sorted(prompts, key=lambda record: ("messages" in record, -record.get("length", 0))):
        replies = {role: own[place(prompt)] for role, own in by_model.items() if place(prompt) in own}
        if evaluation["weights"] and (show_text or not prompt.get("private")):
            yield {"prompt": prompt, "replies": {gate_format.MODEL_NAMES[role]: one for role, one in replies.items()}}


def _comparison(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """The judged model of each run, side by side."""
    columns = [{row.label: row for row in run["rows"]} for run in runs]
    labels = dict.fromkeys(label for column in columns for label in column)
    conditions = [[run["results"][key] for key in ("suite", "text", "data")] for run in runs]
    return {
        "rows": [(label, [column.get(label) for column in columns]) for label in labels],
        "alike": all(entry == conditions[0] for entry in conditions),
    }


def _inline(figures: Iterator[tuple[str, Figure]]) -> list[tuple[str, str]]:
    """Each figure's title, and the figure as a data URL."""
    images = []
    for title, figure in figures:
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        images.append((title, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()))
    return images
