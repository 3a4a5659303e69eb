"""`qa`: does the student answer real questions about real passages as well as the teacher?"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from linearard_dist.evaluation import statistics
from linearard_dist.evaluation.gates.base import Case, Gate, Rule
from linearard_dist.evaluation.measure import Record, Trial

HEAD = "Read the passages below. A question about one of them follows, and its answer is a few words from the text."
PER_PREFIX = {"near": 128, "far": 32}  # questions that share one packing of passages, at most
FILLER_TOKENS = 512  # in one piece, at least

RULE = Rule(
    "qa",
    "× the teacher's loss",
    "The model answers questions worse than the teacher. Train on text with questions and answers at up to the "
    "native length, with the logit loss, or give the drills less weight.",
    ceiling=True,
)


class Asked(NamedTuple):
    number: int
    passage: int
    tokens: list[int]  # the question, and then its answer
    answer_start: int


def measure(trial: Trial) -> Iterator[Record]:
    suite, runner = trial.suite, trial.runner
    near = ("near", suite.native_length // 2, suite.questions)
    far = ("far", suite.target_length, 0 if trial.window else suite.far_questions)
    for reach, length, count in (near, far):
        packs = list(_packs(trial, length, count, PER_PREFIX[reach])) if count else []
        for tokens, questions in trial.each(packs, f"sets of passages at {length:,} tokens"):
            prefix = runner.prefill(tokens)
            for batch in runner.batches(questions, length - len(tokens), len(tokens)):
                reads = runner.read([asked.tokens for asked in batch], [asked.answer_start for asked in batch], prefix)
                for asked, read in zip(batch, reads, strict=True):
                    where = {"reach": reach, "index": asked.number, "passage": asked.passage}
                    yield {**where, "loss": read.losses.sum().item(), "exact": 100 * bool(read.hits.all())}
            del prefix


def _packs(trial: Trial, length: int, count: int, per_prefix: int) -> Iterator[tuple[list[int], list[Asked]]]:
    """Prefixes of one length, each with questions on its passages. No question is asked twice."""
    material, template, rng = trial.material, trial.material.template, trial.rng("qa")
    numbers = {context: n for n, context in enumerate(dict.fromkeys(row.context for row in material.questions))}
    passages = [template.encode_within(f"\n\n{context}") for context in numbers]
    waiting = []
    for number, row in enumerate(material.questions):
        question = template.ask(f"\n\nQuestion: {row.question}", "Answer:")
        tokens = question + template.encode_within(f" {row.answer}")
        if len(question) < len(tokens) <= length // 3:
            waiting.append(Asked(number, numbers[row.context], tokens, len(question)))
    head = template.opening + template.encode(HEAD)
    room = length - len(head) - max((len(asked.tokens) for asked in waiting), default=0)
    waiting = [waiting[n] for n in rng.permutation(len(waiting)) if len(passages[waiting[n].passage]) <= room]
    while waiting and count:
        packed, left = {}, room
        for n in dict.fromkeys([*(asked.passage for asked in waiting), *rng.permutation(len(passages)).tolist()]):
            if len(passages[n]) <= left:
                packed[n], left = passages[n], left - len(passages[n])
        chosen = [asked for asked in waiting if asked.passage in packed][: min(count, per_prefix)]
        shuffled = [packed[n] for n in rng.permutation(list(packed))]
        yield head + _padded(shuffled, material.hay(rng, left, trial.suite.target_length)), chosen
        done = {asked.number for asked in chosen}
        waiting, count = [asked for asked in waiting if asked.number not in done], count - len(chosen)


def _padded(passages: list[list[int]], filler: np.ndarray) -> list[int]:
    """Other text fills what the passages leave of the length, in pieces that are spread among them."""
    count = min(max(len(filler) // FILLER_TOKENS, 1), len(passages))
    pieces = {n * len(passages) // count: piece.tolist() for n, piece in enumerate(np.array_split(filler, count))}
    return list(itertools.chain.from_iterable(pieces.get(n, []) + passage for n, passage in enumerate(passages)))


def _figures(records: list[Record], reach: str) -> dict[str, Any] | None:
    if not (records := [record for record in records if record["reach"] == reach]):
        return None
    losses, exact = ([record[key] for record in records] for key in ("loss", "exact"))
    return {"loss": statistics.mean(losses), "exact": statistics.percentage(exact)}


def judge(case: Case) -> Iterator[Gate]:
    if case.material.questions:
        length = case.suite.native_length // 2
        found = statistics.ratio(*case.pairs("loss", reach="near"), case.pairs("passage", reach="near")[0])
        unasked = f"No passage fits into {length:,} tokens with its question: give shorter ones."
        why_not = case.why_not(unasked if case.suite.questions else "No question was asked: set eval.questions.")
        answers = {
            "teacher": _figures(case.teacher, "near"),
            "student": _figures(case.student, "near"),
            "student_at_target": _figures(case.student, "far"),
        }
        yield RULE.gate(found, case.limits.qa, why_not, length=length, answers=answers)
