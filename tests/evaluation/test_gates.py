"""Each gate passes a good model and fails one that lacks just its skill, through `linearard eval`'s own code."""

import json
import string

import numpy as np
import pytest
import torch

from linearard_dist.config.evaluation import Limits
from linearard_dist.evaluation import command, report
from linearard_dist.evaluation.eval_data import EvalData
from linearard_dist.evaluation.gates import gate_classes, long_text, needles
from linearard_dist.evaluation.models import EvaluatedModel
from linearard_dist.evaluation.runner import open_runner
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.gate_format import summary, terminal_text
from tests.data.helpers import jsonl
from tests.support import copier, jobs, tiny

SETTINGS = ["long_windows=0", f"lengths={copier.TARGET}", "needles=20", "lookups=32"]
CYRILLIC = "бвгджзклмнпрстфхцчш"
SHORT_GATES = ("short_accuracy", "lookup_short", "qa", "chat", "chat_end", "task_short")


def book(rng, chapters=8):
    """Each chapter repeats a sentence of its own, and ends in names that the teacher has last seen too long ago."""

    def words(count, letters=string.ascii_lowercase):
        return " ".join("".join(rng.choice(list(letters), 7)) for _ in range(count))

    names = words(8, string.ascii_uppercase)
    return "".join(f"{words(6)}. " * 24 + f"{names}. " for _ in range(chapters))


def code_rows(rng, rows, lines):
    """What a copier can answer: the context holds each question with its answer."""
    asked = [(f"Who has seat {n:03}?", "".join(rng.choice(list(CYRILLIC), 4))) for n in range(lines)]
    context = "".join(f"\n\nQuestion: {question}\nAnswer: {answer}." for question, answer in asked)
    return [{"context": context, "question": question, "answers": [answer]} for question, answer in asked[:rows]]


class Bench:
    def __init__(self, folder):
        self.folder, self.count, rng = folder, 0, np.random.default_rng(0)
        self.teachers = {chat: copier.save(folder / f"teacher-{chat}", copier.NATIVE, chat) for chat in (False, True)}
        self.books = jsonl(folder / "books.jsonl", [{"text": book(rng, 16)}])
        self.signs = jsonl(folder / "signs.jsonl", [{"text": "§±¶ " * 400}])
        asked = [(f"Who has seat {n:03}?", "".join(rng.choice(list(CYRILLIC), 4))) for n in range(30)]
        rows = [{"context": f"Question: {q} Answer: {a}.", "question": q, "answers": {"text": [a]}} for q, a in asked]
        self.questions = jsonl(folder / "questions.jsonl", rows)
        self.task = jsonl(
            folder / "seats.jsonl", [row for lines in (12, 12, 12, 36) for row in code_rows(rng, 36, lines)]
        )
        turns = [("user", "Say."), ("assistant", "{n}¤ABC¤DEF¤GHIJKLMNOPQRS"), ("user", "Again."), ("assistant", "No")]
        rows = [{"messages": [{"role": role, "content": text.format(n=n)} for role, text in turns]} for n in range(70)]
        self.chats = jsonl(folder / "chats.jsonl", rows)

    def judge(self, *overrides, chat=False, teacher=True, data=None, length=copier.TARGET, **damage):
        self.count += 1
        model = copier.save(self.folder / f"model-{self.count}", length, chat=chat, **damage)
        target = jobs.evaluation_target(model, self.teachers[chat] if teacher else None, self.folder / f"out-{chat}")
        usual = [f"books={self.books}", f"chats={self.chats}" if chat else f"signs={self.signs}"]
        own = ["chats=32", "needles=0", "lookups=0", "tail_windows=0"] if chat else [f"qa={self.questions}"]
        return command.evaluate(target, [*SETTINGS, *own, *overrides], usual if data is None else data, None)


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "_inline", lambda figures: [])  # drawing would take much of the time
        yield Bench(tmp_path_factory.mktemp("bench"))


@pytest.fixture(scope="module")
def good(bench):
    return bench.judge()


def names(found, passed):
    return [
        gate["name"] + f":{gate['corpus']}" * (gate["name"] == "short_accuracy")
        for gate in found["gates"]
        if gate["passed"] is passed
    ]


def gate(found, name):
    return next(gate for gate in found["gates"] + found["metrics"] if gate["name"] == name)


def test_every_limit_has_its_gate():
    assert [gate.name for gate in gate_classes()][:-1] == [key for key in Limits.model_fields if key != "single_depth"]


def test_a_good_model_is_ready(good):
    shorts = [f"short_accuracy:{name}" for name in ("books", "signs", "builtin:pydoc", "builtin:stdlib")]
    long = ["tail_perplexity", "far_context", "single", "multi_key", "lookup_long"]
    assert names(good, True) == [*shorts, "lookup_short", "qa", *long]
    assert [gate["limit"] for gate in good["gates"]] == [99, 99, 99, 99, 0.9, 1.1, 1.03, 0.95, 90, 0.8, 1]
    assert all(gate["low"] <= gate["value"] <= gate["high"] and not gate["advice"] for gate in good["gates"])
    assert good["ready"] is True
    assert terminal_text(good).endswith("\nReady at 2,048 tokens: all 11 gates passed.")
    assert [(one["name"], one["length"], one["limit"]) for one in good["metrics"]] == [("qa", 2048, None)]


def test_the_untrained_model_is_spared_samples_and_its_figures_stay_comparable(bench):
    teacher = EvaluatedModel(str(bench.teachers[False]), window=copier.NATIVE)
    student = EvaluatedModel(str(bench.folder / "same"))
    copier.save(bench.folder / "same", copier.TARGET)
    models = {"teacher": teacher, "untrained": student, "trained": student}
    target = command.Target(models, copier.NATIVE, copier.TARGET, None, RunFolder(bench.folder / "three"))
    keys = [*SETTINGS, "lookups=0", "short_windows=1", "tail_windows=4"]  # too few windows to decide
    found = command.evaluate(target, keys, [f"books={bench.books}"], None)

    untrained, trained = (found["models"][role]["measures"] for role in ("untrained", "trained"))
    assert (len(untrained["multi_key"]), len(trained["multi_key"])) == (20, 40)
    assert len(untrained["long_text"]) == 4 < len(trained["long_text"])
    losses = [record["loss"] for record in found["models"]["teacher"]["measures"]["long_text"]]
    gain = np.mean([record["loss"] for record in untrained["long_text"]]) - np.mean(losses[:4])
    assert gate(found, "tail_perplexity")["scores"]["untrained"] == pytest.approx(np.exp(np.mean(losses) + gain))


def test_each_figure_stands_beside_that_of_the_cut_original(good):
    assert gate(good, "single")["scores"] == {"teacher": pytest.approx(40, abs=20), "untrained": None, "trained": 100}
    scores = gate(good, "lookup_long")["scores"]
    assert (scores["teacher"], scores["trained"]) == (pytest.approx(50, abs=20), 100)
    assert gate(good, "lookup_long")["value"] == pytest.approx(scores["trained"] / scores["teacher"])
    assert f"exact look-ups in 2,048 tokens (100.0% against {scores['teacher']:.1f}%)" in summary(good)
    assert "It lost nothing that shows." in summary(good)


@pytest.mark.parametrize("chat", [False, True])
def test_a_model_judged_against_itself_passes_every_short_gate(bench, chat):
    found = bench.judge("lengths=1024", f"task_files.seats={bench.task}", chat=chat, length=copier.NATIVE)
    short = [gate for gate in found["gates"] if gate["name"] in SHORT_GATES and gate["value"] is not None]
    assert len(short) == 7
    assert all(gate["passed"] for gate in short)
    assert names(found, False) == []


@pytest.mark.parametrize(
    ("damage", "failed"),
    [
        ({"muted": "§"}, ["short_accuracy:signs"]),
        ({"muted": "Ð"}, ["qa"]),  # the first byte of most Cyrillic letters
        ({"sure_until": copier.NATIVE}, ["tail_perplexity"]),  # as a model that is not scaled
        ({"reach": copier.NATIVE}, ["far_context", "single", "multi_key"]),  # it ignores far context
        ({"muted": "7"}, ["lookup_short", "single", "multi_key"]),  # it cannot copy a number exactly
    ],
)
def test_a_planted_fault_fails_the_gates_that_should_catch_it(bench, damage, failed):
    found = bench.judge(**damage)
    assert (found["ready"], names(found, False)) == (False, failed)
    assert all(
        " ".join(gate["advice"].split()[:4]) in terminal_text(found) for gate in found["gates"] if gate["advice"]
    )


def test_a_model_that_confuses_keys_finds_one_needle_and_no_record(bench):
    found = bench.judge(span=2)
    assert gate(found, "multi_key")["passed"] is gate(found, "lookup_short")["passed"] is False
    assert gate(found, "lookup_long")["passed"] is False


def test_a_model_that_is_blind_at_one_depth_fails_even_with_a_good_mean(bench):
    found = bench.judge("gates.single=75", reach=copier.TARGET - 300)
    single = gate(found, "single")
    assert (single["value"], single["passed"], single["margin"]) == (80, False, -1)
    assert "0%, 100%, 100%, 100%, 100%" in single["note"]
    assert gate(bench.judge("gates={single: 75, single_depth: 0}", reach=copier.TARGET - 300), "single")["passed"]


@pytest.mark.parametrize(
    ("stated", "reply"),
    [("1234567", " 1234567"), ("**1234567", " **1234567"), ("1234 567", " 1234 "), ("ABCDEFG", " ABC")],
)
def test_a_needles_reply_is_the_greedy_one_up_to_where_it_is_right_or_wrong(bench, stated, reply):
    data = EvalData(tiny.tokenizer(), None, None)
    prefix, question = data.template.encode(f"K: {stated}. L: 7654321."), data.template.encode(" K:")
    with open_runner(EvaluatedModel(bench.teachers[False]).load(torch.float32, "cpu"), 1e9) as runner:
        cache = runner.prefill(prefix)
        assert needles.greedy_replies(runner, data, cache, [question], ["1234567"]) == [reply]
        assert tiny.tokenizer().decode(runner.generate([prefix + question], 12)[0]).startswith(reply)


def test_far_words_are_those_whose_last_mention_the_teacher_cannot_see():
    pieces = [
        "Zor",
        "ba",
        " met",
        " Ann",
        ".",
        " 北",
        "京",
        " Ann",
        " met",
        " Zor",
        "ba",
        ",",
        "京",
        " Ann",
        " Zor",
        "ba",
    ]
    words = long_text.split_words(pieces)
    assert [text for text, _, _ in words[:5]] == ["Zorba", "met", "Ann", "北", "京"]
    mask = long_text.far_words(words, len(pieces), teacher_start=7)
    assert np.flatnonzero(mask).tolist() == [7, 8, 9, 10, 12]


def test_a_model_that_computes_nan_fails_and_breaks_nothing(bench):
    found = bench.judge(sure_until=0, unsure="nan")
    assert names(found, True) == []
    assert found["ready"] is False


def test_too_few_samples_decide_nothing_and_more_are_drawn_first(bench):
    found = bench.judge("tail_windows=1", "needles=5", "short_windows=2")
    assert (gate(found, "tail_perplexity")["samples"], gate(found, "tail_perplexity")["passed"]) == (4, None)
    assert "raise eval.tail_windows" in gate(found, "tail_perplexity")["advice"]
    assert (gate(found, "single")["samples"], gate(found, "single")["passed"]) == (20, True)
    assert (gate(found, "short_accuracy")["samples"], gate(found, "short_accuracy")["passed"]) == (8, True)
    assert found["ready"] is None


def test_what_was_not_measured_never_passes(bench):
    found = bench.judge("lengths=512", "needles=null", "lookups=null", "questions=0")
    long = ["tail_perplexity", "far_context", "single", "multi_key", "lookup_long"]
    assert (found["ready"], names(found, None)) == (None, ["qa", *long])
    assert all(gate["value"] is None and "eval." in gate["advice"] for gate in found["gates"] if gate["passed"] is None)

    alone = bench.judge(teacher=False)
    assert (alone["ready"], names(alone, True)) == (None, ["single"])
    assert "--teacher" in gate(alone, "qa")["advice"]


def test_long_text_means_long_documents(bench):
    tickets = jsonl(bench.folder / "tickets.jsonl", [{"text": text[:80]} for text in tiny.documents(400)])
    few = ["needles=0", "lookups=0", "questions=0"]
    tail = gate(bench.judge(*few, data=[tickets, bench.books]), "tail_perplexity")
    assert (tail["corpus"], tail["note"]) == ("books", None)
    found = bench.judge(*few, data=[tickets])
    far = gate(found, "far_context")
    assert (far["corpus"], far["samples"] >= 8) == ("builtin:stdlib", True)
    assert "the long documents are Python code" in terminal_text(found)


def test_a_corpus_that_is_too_small_to_decide_on_has_no_limit_and_says_so(bench):
    notes = jsonl(bench.folder / "notes.jsonl", [{"text": "a note. " * 12}])
    found = bench.judge("needles=0", "lookups=0", "tail_windows=0", data=[notes])
    (small,) = (metric for metric in found["metrics"] if metric["corpus"] == "notes")
    assert (small["limit"], small["passed"], small["value"]) == (None, None, 100)
    assert "no limit  " in terminal_text(found)
    assert "held-out tokens" in small["note"]


def test_questions_that_do_not_fit_are_counted(bench):
    rows = [{"context": "x y " * (9 if n < 9 else 900), "question": f"Q{n}?", "answers": ["x"]} for n in range(30)]
    found = bench.judge("needles=0", "lookups=0", "tail_windows=0", f"qa={jsonl(bench.folder / 'long-qa.jsonl', rows)}")
    assert gate(found, "qa")["note"].startswith("21 of 30 questions do not fit")


def test_retrieval_tasks_and_shorter_lengths_are_measured_once_and_have_no_limit(bench):
    found = bench.judge("lengths=[1024, 2048]", "long_windows=2", "tasks=[single, multi_query]", "questions=0")
    measured = [(one["name"], one["length"]) for one in found["metrics"] if one["value"] is not None]
    retrieval = [("retrieval/multi_query", 1024), ("retrieval/multi_query", 2048)]
    assert measured == [("tail_perplexity", 1024), ("single", 1024), ("lookup_long", 1024), *retrieval]
    assert {record["measure"] for record in found["models"]["model"]["records"]} >= {"retrieval", "single"}


def test_the_seed_changes_every_window_and_prompt(bench, good):
    ours, others = (found["models"]["model"]["measures"] for found in (good, bench.judge("seed=1")))
    for measure, key in (("short_text", "start"), ("long_text", "end"), ("single", "reply"), ("lookup", "depth")):
        assert [record[key] for record in ours[measure][:8]] != [record[key] for record in others[measure][:8]]


def test_the_users_task_is_judged_within_and_beyond_the_native_length(bench):
    few = ["needles=0", "lookups=0", "tail_windows=0", "questions=0", "task_rows=36", f"task_files.seats={bench.task}"]
    found = bench.judge(*few)
    short, long = gate(found, "task_short"), gate(found, "task_long")
    assert (short["corpus"], short["samples"], short["scores"]["trained"], short["passed"]) == ("seats", 36, 100, True)
    assert (long["scores"]["trained"], long["passed"]) == (100, True)
    assert 30 < long["scores"]["teacher"] < 80  # it keeps the end of the context

    assert gate(bench.judge(*few, muted="Ð"), "task_short")["passed"] is False
    blind = bench.judge(*few, reach=600)
    assert (gate(blind, "task_short")["passed"], gate(blind, "task_long")["passed"]) == (True, False)


def test_where_the_original_scores_0_the_scores_are_compared(bench):
    rng = np.random.default_rng(1)
    early = jsonl(bench.folder / "early.jsonl", code_rows(rng, 9, 40))
    found = gate(bench.judge("needles=0", "lookups=0", "tail_windows=0", f"task_files.early={early}"), "task_long")
    assert (found["scores"]["teacher"], found["value"], found["limit"], found["passed"]) == (0, 100, 0, True)


def test_a_good_chat_model_is_asked_its_own_conversations_and_the_report_keeps_them_private(bench):
    found = bench.judge(chat=True)
    assert [(gate(found, name)["value"], gate(found, name)["passed"]) for name in ("chat", "chat_end")] == [
        (100, True)
    ] * 2
    page = bench.folder / "out-True/report.html"
    assert "ABC¤DEF" in json.dumps(found, ensure_ascii=False)
    assert "ABC¤DEF" not in page.read_text()
    assert page.read_text().count("<b>user:</b>") >= 3
    bench.judge("show_text=true", chat=True)
    assert page.read_text().count("¤ABC¤DEF¤GHIJKLMNOPQRS</span>") == 2 * 3


def test_a_model_that_never_ends_its_turn_passes_chat_and_fails_chat_end(bench):
    found = bench.judge("gates.chat=90", chat=True, muted="</s>")
    assert (gate(found, "chat")["passed"], gate(found, "chat_end")["passed"]) == (True, False)


def test_a_model_whose_replies_drift_fails_chat_and_passes_chat_end(bench):
    found = bench.judge(chat=True, muted="¤")
    assert (gate(found, "chat")["passed"], gate(found, "chat_end")["passed"]) == (False, True)


@pytest.mark.parametrize(("count", "words"), [(1, 20), (4, 300)])
def test_built_in_prompts_make_up_for_chats_that_are_few_or_too_long(bench, count, words):
    turns = [{"role": "user", "content": "say it " * words}, {"role": "assistant", "content": "it"}]
    found = bench.judge(chat=True, data=[jsonl(bench.folder / f"{count}.jsonl", [{"messages": turns}] * count)])
    assert (gate(found, "chat")["samples"] >= 32, gate(found, "chat")["passed"]) == (True, True)
    assert bool(gate(found, "chat")["note"]) == (words == 300)


def test_replies_that_never_end_do_not_hold_up_ready(bench):
    found = bench.judge("reply_len=2", chat=True)
    assert "chat_end" not in names(found, None)
    assert "eval.reply_len" in gate(found, "chat_end")["advice"]
