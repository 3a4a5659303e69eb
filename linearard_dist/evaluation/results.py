"""eval.json: each model's records, the figures that summarise them, and the verdict."""

import dataclasses
import hashlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from linearard_dist.config.evaluation import NEEDLE_TASKS
from linearard_dist.errors import InputError
from linearard_dist.evaluation import statistics
from linearard_dist.evaluation.suite import Suite
from linearard_dist.evaluation.verdict import judge
from linearard_dist.runs import atomic
from linearard_dist.runs.folder import FORMAT, check_format

LABELS = {"teacher": "teacher", "untrained": "untrained student", "trained": "trained student", "model": "model"}


def new(suite: Suite, text: np.ndarray) -> dict[str, Any]:
    settings = json.loads(json.dumps(dataclasses.asdict(suite)))
    fingerprint = hashlib.sha256(text.tobytes()).hexdigest()
    return {"format": FORMAT, "verdict": None, "suite": settings, "text": fingerprint, "models": {}}


def read(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_text(encoding="utf-8"))
        check_format(found, path)
        if not {"suite", "text", "models", "verdict"} <= found.keys():
            raise KeyError
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path}: no evaluation there: run `linearard eval {path.parent}` first") from None
    return found


def resume(path: Path, suite: Suite, text: np.ndarray) -> dict[str, Any]:
    """What `path` holds if it was measured on the same suite and text, and else a fresh start."""
    fresh = new(suite, text)
    found = read(path) if path.exists() else fresh
    return found if all(found[key] == fresh[key] for key in ("suite", "text")) else fresh


def write(path: Path, results: dict[str, Any]) -> None:
    atomic.write_json(path, results)


def add(results: dict[str, Any], name: str, records: list[dict[str, Any]]) -> None:
    """Enter a model's records, and bring everything that is derived from them up to date."""
    records = sorted(records, key=lambda r: (r["kind"], r.get("length", 0), r.get("task", ""), r["index"]))
    models = results["models"]
    models[name] = _summarise(records) | {"records": records}
    if "teacher" in models and (best := models["teacher"]["short"]["accuracy"]["value"]):
        for model in models.values():
            model["short"]["share_of_teacher"] = 100 * model["short"]["accuracy"]["value"] / best
    results["verdict"] = judge(results)


def _summarise(records: list[dict[str, Any]]) -> dict[str, Any]:
    short, long, retrieval = ([r for r in records if r["kind"] == kind] for kind in ("short", "long", "retrieval"))
    by_position = [
        {"end": end, "perplexity": statistics.perplexity([record["losses"][n] for record in long])}
        for n, end in enumerate(long[0]["ends"] if long else ())
    ]
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for record in retrieval:
        for group in (record["task"], *["needles"] * (record["task"] in NEEDLE_TASKS), "all"):
            scores[str(record["length"])][group].append(record["score"])
    return {
        "short": {
            "perplexity": statistics.perplexity([record["loss"] for record in short]),
            "accuracy": statistics.mean([record["accuracy"] for record in short]),
        },
        "long": {"tail": by_position[-1]["perplexity"] if long else None, "by_position": by_position},
        "retrieval": {
            length: {group: statistics.percentage(values) for group, values in groups.items()}
            for length, groups in scores.items()
        },
    }
