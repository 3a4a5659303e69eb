"""The report's figures. They are drawn without pyplot, so no display and no global state are involved."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from linearard_dist.evaluation.results import LABELS
from linearard_dist.evaluation.suite import DEPTHS

COLOURS = {"teacher": "#6b7280", "untrained": "#d97706", "trained": "#2563eb", "model": "#2563eb"}
_TERMS = ("loss", "relation", "logit", "lm", "hidden")


def _as_text(label: str) -> str:
    """A name from the user is text, not mathematics."""
    return label.replace("$", r"\$")


def _tidy(axes: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _log_axis(axes: Any) -> None:
    low, high = axes.get_ylim()
    if high > 4 * max(low, 0):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * axes.get_ylim()[0] else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    _tidy(axes)


def loss_curves(metrics: list[dict[str, Any]]) -> Figure | None:
    """A panel per stage, since stages weigh different terms."""
    metrics = [row for row in metrics if "loss" in row]
    stages = sorted({row["stage"] for row in metrics})
    if not stages:
        return None
    figure = Figure(figsize=(9, 3), layout="constrained")
    for stage, axes in zip(stages, figure.subplots(1, len(stages), squeeze=False)[0], strict=True):
        rows = [row for row in metrics if row["stage"] == stage]
        names = [name for name in rows[-1] if name.rpartition("/")[2] in _TERMS and not name.startswith("eval/")]
        for name in names[1:] if len(names) == 2 else names:
            axes.plot(
                *zip(*((row["step"], row[name]) for row in rows if name in row), strict=True), label=name, linewidth=1.2
            )
        axes.set(title=f"stage {stage}", xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(frameon=False, fontsize="small")
        _log_axis(axes)
    return figure


def gate_curves(metrics: list[dict[str, Any]]) -> Figure | None:
    """A panel for each gate that was measured during training, with a line for each corpus."""
    panels: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for row in metrics:
        for name in (name for name in row if name.startswith("eval/")):
            gate, _, corpus = name.removeprefix("eval/").partition("/")
            panels[gate][corpus].append((row["step"], row[name]))
    if not panels:
        return None
    rows = math.ceil(len(panels) / 3)
    figure = Figure(figsize=(9, 2.3 * rows), layout="constrained")
    for place, (gate, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 3, place, title=gate, xlabel="step")
        lines = [axes.plot(*zip(*points, strict=True), marker="o", markersize=3)[0] for points in curves.values()]
        if any(curves):
            axes.legend(lines, list(map(_as_text, curves)), frameon=False, fontsize="x-small")
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        _tidy(axes)
    return figure


def perplexity_by_position(curves: Sequence[tuple[str, dict[str, Any], str | None]]) -> Figure | None:
    """`curves` are (label, a model's results, colour)."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    lines, labels = [], []
    for label, model, colour in curves:
        if points := model["long"]["by_position"]:
            values = [point["perplexity"]["value"] for point in points]
            lines += axes.plot([point["end"] for point in points], values, marker="o", markersize=3, color=colour)
            labels.append(_as_text(label))
    if not lines:
        return None
    axes.set(xlabel="position in the text", ylabel="perplexity")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    figure.legend(lines, labels, loc="outside right upper", frameon=False)
    _log_axis(axes)
    return figure


def retrieval_map(results: dict[str, Any]) -> Figure | None:
    """Length × depth for each model, over the tasks that ask for one needle."""
    lengths, grids = results["suite"]["lengths"], {}
    for name, model in results["models"].items():
        scores = defaultdict(list)
        for record in model["records"]:
            if record.get("depth") is not None:
                scores[DEPTHS.index(record["depth"]), lengths.index(record["length"])].append(record["score"])
        if scores:
            grids[name] = np.full((len(DEPTHS), len(lengths)), np.nan)
            for cell, values in scores.items():
                grids[name][cell] = np.mean(values)
    if not grids:
        return None
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for (name, grid), axes in zip(grids.items(), figure.subplots(1, len(grids), squeeze=False)[0], strict=True):
        axes.imshow(grid, cmap="RdYlBu", vmin=-25, vmax=125, aspect="auto")
        for (row, column), value in np.ndenumerate(grid):
            axes.text(column, row, "–" if np.isnan(value) else f"{value:.0f}", ha="center", va="center")
        axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
        axes.set_yticks(range(len(DEPTHS)), [f"{depth:.0%}" for depth in DEPTHS])
        axes.set(title=LABELS[name], xlabel="length", ylabel="depth")
    return figure
