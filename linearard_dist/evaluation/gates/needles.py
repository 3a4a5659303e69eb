"""`single` and `multi_key`: does the model find a code at the target length, at any depth, and among look-alikes?

A reply is right if the first number in it is the code. A prompt is read once, and its questions share the cache.
"""

import re
from collections.abc import Iterator
from typing import Any

from linearard_dist.evaluation import statistics
from linearard_dist.evaluation.gates.base import Case, Gate, Rule, at_target
from linearard_dist.evaluation.measure import Record, Trial
from linearard_dist.evaluation.suite import DEPTHS
from linearard_dist.evaluation.tasks import NEEDLE_HEAD, draw_needles, needle_question, scatter

KEYS = {"single": 1, "multi_key": 4}  # in a prompt
QUESTIONS = {"single": 1, "multi_key": 2}  # times `needles`: a ratio of two scores is noisier than one score
LEAD_IN = 3  # tokens that may come before the code

SINGLE = Rule(
    "single",
    "% found",
    "The model misses a fact in a long text. Train with drills and skip, and add a stage at the target length. "
    "If it misses the start of the text, set rope.factor higher than rope.target_length needs.",
)
MULTI_KEY = Rule(
    "multi_key",
    "× the teacher's score",
    "The model confuses similar facts in a long text. Give the drills more weight or more steps.",
)


def measure(trial: Trial) -> Iterator[Record]:
    """The teacher gets the same keys, codes and depths as the student, at half its native length."""
    suite = trial.suite
    length = suite.native_length // 2 if trial.window else suite.target_length
    if trial.material.tokenizer is None:
        return
    for task in ["multi_key"] if trial.window else KEYS:
        count = suite.needles * QUESTIONS[task]
        for first in trial.each(range(0, count, KEYS[task]), f"prompts of {task} at {length:,} tokens"):
            yield from (record for record in _ask(trial, task, first, length) if record["index"] < count)


def _ask(trial: Trial, task: str, first: int, length: int) -> Iterator[Record]:
    template, rng = trial.material.template, trial.rng(task, first)
    names, codes, sentences = draw_needles(rng, KEYS[task], 1)
    depths = [DEPTHS[(first + n) % len(DEPTHS)] for n in range(len(names))]
    facts = list(zip(depths, map(template.encode_within, sentences), strict=True))
    questions = [template.ask(*needle_question([name], several=False)) for name in names]
    head = template.opening + template.encode(NEEDLE_HEAD)
    # Rounded up, so that prefixes come in few lengths: cuDNN plans anew for each.
    ending = -(-(max(map(len, questions)) + LEAD_IN + 1 + len(codes[0])) // 16) * 16
    room = length - ending - len(head) - sum(len(fact) for _, fact in facts)
    if room < len(DEPTHS):
        return
    prefix = head + scatter(
        facts, trial.material.hay(rng, room, trial.suite.target_length), template.encode("end.")[-1]
    )
    if len(questions) == 1:  # with nothing to share, one pass is quicker than a second over the cache
        replies = _replies(trial, None, 0, [prefix + questions[0]], codes)
    else:
        replies = _replies(trial, trial.runner.prefill(prefix), len(prefix), questions, codes)
    for n, (depth, code, reply) in enumerate(zip(depths, codes, replies, strict=True)):
        score = 100 * (_lacks(reply, code) == "")
        yield {"task": task, "index": first + n, "prompt": first, "depth": depth, "score": score, "reply": reply}


def _lacks(reply: str, code: str) -> str | None:
    """What a reply must go on with to be right: nothing if it is, and None if it cannot become so."""
    number = re.sub("^[^0-9]*", "", reply)[: len(code)]
    return code[len(number) :] if code.startswith(number) else None


def _replies(trial: Trial, prefix: Any, after: int, questions: list[list[int]], codes: list[str]) -> list[str]:
    """Greedy replies, up to where each is right or wrong.

    The rest of the code is fed in as a draft. One pass gives the tokens that the model would have written too, and
    its first other token, so a reply seldom takes a second.
    """
    runner, template, decode = trial.runner, trial.material.template, trial.material.tokenizer.decode
    answers = [template.encode_within(f" {code}") for code in codes]
    # A space that is a token of its own calls for a number. Without it, chat models start to quote the whole sentence.
    written = [[] if decode(answer[:1]).strip() else answer[:1] for answer in answers]
    drafts = {n: answer[len(written[n]) :] for n, answer in enumerate(answers)}
    while drafts:
        rows = {n: questions[n] + written[n] + draft for n, draft in drafts.items()}
        for batch in runner.batches(list(rows), max(map(len, rows.values())), after):
            starts = [len(rows[n]) - len(drafts[n]) for n in batch]
            for n, read in zip(batch, runner.read([rows[n] for n in batch], starts, prefix), strict=True):
                written[n] += read.choices[: int(read.hits.cumprod(0).sum()) + 1].tolist()
                lacks = _lacks(decode(written[n]), codes[n])
                del drafts[n]
                if lacks and len(written[n]) <= LEAD_IN + len(codes[n]) - len(lacks):
                    drafts[n] = template.encode_within(lacks)
    return [decode(tokens) for tokens in written]


def _by_depth(records: list[Record]) -> dict[str, statistics.Estimate]:
    scores = {depth: [record["score"] for record in records if record["depth"] == depth] for depth in DEPTHS}
    return {f"{depth:.0%}": statistics.percentage(values) for depth, values in scores.items() if values}


def judge(case: Case) -> Iterator[Gate]:
    suite, limits = case.suite, case.limits
    unasked = "The prompts do not fit into this length." if suite.needles else at_target(suite, "needles")
    unasked = "The model has no tokenizer to write prompts with." if case.material.tokenizer is None else unasked
    single, multi = ([record for record in case.student if record["task"] == task] for task in KEYS)

    whole = single and len(single) == suite.needles
    found = statistics.percentage([record["score"] for record in single]) if whole else None
    depths = _by_depth(single) if whole else {}
    gate = SINGLE.gate(
        found, limits.single, unasked, length=suite.target_length, depths=depths, depth_limit=limits.single_depth
    )
    if depths:
        least = min(depth["value"] for depth in depths.values())
        gate["margin"] = min(gate["margin"], SINGLE.margin(least, limits.single_depth))
    if blind := [name for name, depth in depths.items() if depth["value"] < limits.single_depth]:
        advice = f"Under {limits.single_depth:g}% were found at depth {', '.join(blind)}. {SINGLE.remedy}"
        gate |= {"passed": False, "advice": advice}
    yield gate

    mine, theirs = case.pairs("score", task="multi_key")
    whole = mine and len(mine) == suite.needles * QUESTIONS["multi_key"]
    found = statistics.ratio(mine, theirs, case.pairs("prompt", task="multi_key")[0]) if whole else None
    why_not = case.why_not("The teacher found none, so there is no score to compare with." if whole else unasked)
    scores = {"student": statistics.percentage(mine), "teacher": statistics.percentage(theirs)} if whole else {}
    yield MULTI_KEY.gate(
        found, limits.multi_key, why_not, length=suite.target_length, depths=_by_depth(multi), scores=scores
    )
