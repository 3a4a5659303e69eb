"""Short text, perplexity by position, and retrieval at each length: what the verdict and the plots rest on."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from linearard_dist.config.evaluation import NEEDLE_TASKS
from linearard_dist.evaluation import statistics
from linearard_dist.evaluation.measure import Record, Trial
from linearard_dist.evaluation.tasks import PromptMaker, TooShortError, score

log = logging.getLogger(__name__)


def measure(trial: Trial) -> Iterator[Record]:
    yield from _short_text(trial)
    yield from _long_text(trial)
    if trial.material.tokenizer is not None:
        yield from _retrieval(trial)


def _windows(text: np.ndarray, length: int, count: int) -> list[tuple[int, np.ndarray]]:
    """Numbered windows, spread evenly over the text."""
    return [(n, text[n * (len(text) // count) :][:length]) for n in range(count)]


def _short_text(trial: Trial) -> Iterator[Record]:
    suite = trial.suite
    windows = _windows(trial.material.text, suite.short_len, suite.short_windows)
    for batch in trial.batches(windows, suite.short_len, "short windows"):
        for (index, _), read in zip(batch, trial.read_text([tokens for _, tokens in batch]), strict=True):
            accuracy = 100 * read.hits.float().mean().item()
            yield {"kind": "short", "index": index, "loss": read.losses.mean().item(), "accuracy": accuracy}


def _long_text(trial: Trial) -> Iterator[Record]:
    """Mean loss by position. The teacher is shown its window, ending where each bin ends."""
    suite = trial.suite
    ends = list(range(suite.long_len, 1, -suite.bin_len))[::-1]
    for index, tokens in trial.each(_windows(trial.material.text, suite.long_len, suite.long_windows), "long windows"):
        head = trial.read_text([tokens[: trial.window]])[0].losses
        bins = []
        for end in ends:
            beyond = end - 1 > len(head)
            seen = trial.read_text([tokens[:end][-len(head) - 1 :]])[0].losses if beyond else head[: end - 1]
            bins.append(seen[-suite.bin_len :].mean().item())
        yield {"kind": "long", "index": index, "ends": ends, "losses": bins}


def _retrieval(trial: Trial) -> Iterator[Record]:
    suite, material = trial.suite, trial.material
    maker = PromptMaker(material.tokenizer, material.text, material.bos, suite.seed)
    for length, task in itertools.product(suite.lengths, suite.tasks):
        if trial.window and length > trial.window:
            continue
        try:
            prompts = [(index, maker.make(task, length, index)) for index in range(suite.samples)]
        except TooShortError:
            if not trial.share.start:
                log.warning("The task %s does not fit into %s tokens, and is left out", task, length)
            continue
        for batch in trial.batches(prompts, length, f"prompts of {task} at {length:,} tokens"):
            written = trial.runner.write([prompt.tokens for _, prompt in batch], maker.reply_tokens(task))
            for (index, prompt), reply in zip(batch, material.tokenizer.batch_decode(written), strict=True):
                where = {"task": task, "length": length, "index": index, "depth": prompt.depth}
                yield {"kind": "retrieval", **where, "score": score(reply, prompt.answers), "reply": reply}


def summarise(records: list[Record]) -> dict[str, Any]:
    records = sorted(records, key=lambda r: (r["kind"], r.get("length", 0), r.get("task", ""), r["index"]))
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
        "records": records,
    }
