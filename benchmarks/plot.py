"""Draw the figures in docs/ from benchmarks/results/."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.common import RESULTS

DOCS = Path(__file__).parent.parent / "docs"


def read(name: str) -> list[dict[str, Any]]:
    return json.loads((RESULTS / f"{name}.json").read_text())["results"]


def finish(figure: Figure, name: str) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / f"{name}.png", dpi=110)


def kernel() -> None:
    sweep = [row for row in read("kernel") if row["shape"][::2] == [32, 128] and "," not in row["name"]]
    sweep = [row for row in sweep if row["name"] != "attention_kl"]  # timed at one length only
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, key, label in zip(figure.subplots(1, 2), ("ms", "peak_mib"), ("milliseconds", "peak MiB"), strict=True):
        for name in dict.fromkeys(row["name"] for row in sweep):
            points = [(row["shape"][1], row[key]) for row in sweep if row["name"] == name]
            axes.loglog(*zip(*points, strict=True), marker="o", markersize=4, label=name)
        lengths = sorted({row["shape"][1] for row in sweep})
        axes.set_xticks(lengths, [f"{length // 1024}K" for length in lengths])
        axes.set_xticks([], minor=True)
        axes.set(xlabel="tokens (32 heads of 128, bf16, forward + backward)", ylabel=label)
    figure.axes[0].legend(frameon=False)
    finish(figure, "kernel")


if __name__ == "__main__":
    kernel()
