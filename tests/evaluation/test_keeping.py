"""Evaluations of a run folder over time: earlier releases' files, reuse, and nothing lost."""

import json
import shutil
import types

import numpy as np
import pytest
import torch
import yaml

from linearard_dist.config.reader import load_recipe
from linearard_dist.errors import InputError
from linearard_dist.evaluation import command, report, results
from linearard_dist.evaluation.evaluator import Evaluator
from linearard_dist.evaluation.models import EvaluatedModel, Machine
from linearard_dist.evaluation.report import write_report
from linearard_dist.models.spec import read_spec
from linearard_dist.parallel.groups import RankInfo
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.planning.planner import make_plan
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.model_card import write_card
from linearard_dist.training.job_evaluation import JobEvaluation, suite_for
from tests.data.helpers import jsonl, read_held_out
from tests.support import jobs, tiny

RELEASE = jobs.ROOT / "tests/releases/format-1"
ONE_RANK = types.SimpleNamespace(
    rank=0,
    launch=types.SimpleNamespace(process=0, device=torch.device("cpu")),
    broadcast=lambda _, value, __: value,
    all_gather=lambda _, value, __: [value],
)
ONE_INFO = [RankInfo("host", 0, "cpu")]


@pytest.fixture
def released(tmp_path, monkeypatch):
    def copy(name="qkv"):
        run = RunFolder(shutil.copytree(RELEASE / name, tmp_path / name))
        run.recipe.write_text(run.recipe.read_text().replace("/srv/format-1/base", str(RELEASE / "base")))
        return run

    shutil.copy(RELEASE / "text.jsonl", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        report, "_inline", lambda figures: [(title, "data:,") for title, _ in figures]
    )  # drawing would take most of the time
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return copy


@pytest.fixture
def measured(monkeypatch):
    """The models that were really run, each named once for an evaluation."""
    roles, measure = [], Evaluator.measure

    def noting(evaluator, role, *given):
        has_run = measure(evaluator, role, *given)
        noted = vars(evaluator).setdefault("noted", set())
        if has_run and role not in noted:
            noted.add(role)
            roles.append(role)
        return has_run

    monkeypatch.setattr(Evaluator, "measure", noting)
    return roles


def evaluate(run, *overrides, data=()):
    return command.evaluate(jobs.evaluation_target(run.path), overrides, data, None)


def plan_of(run, *overrides):
    return make_plan(load_recipe(run.recipe, overrides), 1, Hardware("cpu", 8, False))


def kept(run):
    return [path.read_bytes() for path in run.path.glob("evaluations/*/eval.json")]


def test_the_evaluations_of_both_releases_open_in_one_report_with_their_figures(released, tmp_path):
    folders = [RELEASE / "qkv", RELEASE / "qkv-cut", RELEASE.with_name("format-2") / "extend"]
    write_report(folders, tmp_path / "old.html")
    page = (tmp_path / "old.html").read_text()
    first, _, second = (json.loads((folder / "eval.json").read_text()) for folder in folders)
    assert all(f"{model['short']['perplexity']['value']:.2f}" in page for model in first["models"].values())
    assert all(f"{gate['value']:.2f}" in page for gate in second["gates"] if gate["value"] and gate["limit"] > 2)
    assert "Not ready at 256 tokens" in page
    assert "<b>user:</b>" not in page

    run = released()
    before = run.evaluation.read_bytes()
    evaluate(run)
    assert kept(run) == [before]


def test_no_evaluation_is_lost_to_a_later_one_and_none_is_made_twice(released, measured):
    run = released()
    evaluate(run)
    own = run.evaluation.read_bytes()
    evaluate(run, "lengths=512", "samples=3")
    special = run.evaluation.read_bytes()
    assert len(measured) == 6

    job = JobEvaluation(plan_of(run), ONE_RANK, run, ONE_INFO)
    job.before()
    assert run.evaluation.read_bytes() == special
    job.after()
    assert (run.evaluation.read_bytes(), special in kept(run)) == (own, True)

    assert evaluate(run, "gates.short_accuracy=1")["gates"][0]["limit"] == 1
    assert (own in kept(run), len(measured)) == (True, 6)


def test_figures_follow_the_weights_and_the_text_and_never_the_name(released, measured):
    run, other = released(), released("lora")
    first = evaluate(run, "untrained=false")
    shutil.copy(other.model / "model.safetensors", run.model)
    second = evaluate(run, "untrained=false")
    assert measured == ["teacher", "trained", "trained"]
    assert first["weights"] != second["weights"]
    assert second["weights"] in (run.model / "README.md").read_text()

    target = jobs.evaluation_target(str(other.path), None, None)
    command.judge(target, load_recipe(run.recipe, ["eval.untrained=false"]).eval, reuse=[run.path])
    assert len(measured) == 3

    found = evaluate(run, "untrained=false", data=["more=text.jsonl"])
    assert measured[3:] == ["teacher", "trained"]
    assert [gate["corpus"] for gate in found["gates"][:4]] == ["more", "source", "builtin:pydoc", "builtin:stdlib"]


@pytest.mark.parametrize("content", ["{", "[]", '{"format": 2, "suite": 0, "text": 0, "verdict": 0, "models": [1]}'])
def test_a_damaged_evaluation_is_set_aside(released, content):
    run = released("qkv-cut")
    run.evaluation.write_text(content)
    JobEvaluation(plan_of(run, "eval.untrained=false"), ONE_RANK, run, ONE_INFO).before()
    found = results.read(run.evaluation)
    assert (kept(run), list(found["models"]), found["ready"]) == ([content.encode()], ["teacher"], None)
    assert {gate["passed"] for gate in found["gates"]} == {None}


def test_a_run_is_judged_in_its_own_precision_on_a_device_that_has_bf16(released, monkeypatch):
    run = released()
    recipe = yaml.safe_load(run.recipe.read_text())
    run.recipe.write_text(yaml.safe_dump(recipe | {"precision": "fp32"}))
    monkeypatch.setattr(Hardware, "of", lambda _: Hardware("cpu", 8, bf16=True))
    assert evaluate(run)["precision"] == "float32"


def test_a_run_is_judged_again_once_its_questions_and_tasks_are_gone(assets, tmp_path):
    row = {"context": "a b", "question": "c", "answers": ["a"]}
    file = tmp_path / "questions.jsonl"
    file.write_text(json.dumps(row))
    settings = {"enabled": False, "short_windows": 1, "chats": 1, "qa": str(file), "task_files": {"mine": str(file)}}
    run = jobs.train(assets.recipe(tmp_path / "run", eval=settings))
    file.unlink()
    data = evaluate(run)["data"]
    assert (data["questions"], data["tasks"]) == (1, {"mine": 1})


def test_bad_questions_stop_a_job_before_it_trains(released):
    run = released("qkv-cut")
    with pytest.raises(InputError, match=r"eval\.qa: text\.jsonl, line 1"):
        JobEvaluation(plan_of(run, "eval.qa=text.jsonl"), ONE_RANK, run, ONE_INFO)


def test_built_in_text_that_was_trained_on_is_left_out(released):
    run = released()
    plain = evaluate(run, "untrained=false")["data"]["corpora"][1]
    np.save(run.tokens, read_held_out("builtin:pydoc", tiny.tokenizer(), 5000).tokens)
    trained_on = evaluate(run, "untrained=false")["data"]["corpora"][1]
    assert (plain["name"], plain["dropped"], trained_on["name"]) == ("builtin:pydoc", 0, "builtin:pydoc")
    assert trained_on["dropped"] > 4900


def test_the_same_weights_under_another_config_are_another_model(released, measured, tmp_path):
    recipe = released().read_recipe()
    teacher = EvaluatedModel(recipe.model, window=64)
    for factor in (4, 8, 4):
        spec = read_spec(recipe.model_copy(update={"rope": recipe.rope.model_copy(update={"factor": factor})}))
        models = {"teacher": teacher, "model": EvaluatedModel(recipe.model, spec.student_config)}
        target = command.Target(models, 64, 256, None, RunFolder(tmp_path / f"x{factor}"))
        command.judge(target, recipe.eval, ["text.jsonl"], reuse=[tmp_path / "x4"])
    assert measured == ["teacher", "model", "model"]


def test_a_run_that_kept_no_held_out_text_reads_it_again_or_says_that_it_cannot(released, tmp_path, caplog):
    run = released()
    np.save(run.path / "held_out.npy", np.empty(0, np.int32))

    def first_corpus(model):
        target = jobs.evaluation_target(str(model), None, tmp_path / "out")
        return command.evaluate(target, ["untrained=false"], [], None)["data"]["corpora"][0]["name"]

    assert first_corpus(run.path) == first_corpus(run.model) == "source"
    (tmp_path / "text.jsonl").unlink()
    assert first_corpus(run.path) == "builtin:pydoc"
    assert "held-out tokens of source, and cannot read more" in caplog.text


def test_a_checkpoint_is_scored_as_its_export_is_and_training_does_not_notice(released, measured):
    run = released("lora")
    before, plan = jobs.snapshot(run.path), plan_of(run)
    job = JobEvaluation(plan, ONE_RANK, run, ONE_INFO)
    state = torch.get_rng_state()
    figures = job.during(16)
    assert torch.equal(torch.get_rng_state(), state)
    assert (job.during(16), measured) == (figures, ["teacher", "trained", "trained"])
    assert jobs.snapshot(run.path) == before

    quick, models = suite_for(plan).quick(), jobs.evaluation_target(run.path).models
    evaluator, records = Evaluator(quick, job._data, plan.recipe.eval.gates, Machine.local()), {}
    for role in ("teacher", "trained"):
        evaluator.measure(role, lambda role=role: models[role].load(torch.float32, "cpu"), models[role].window, records)
    gates = [gate for gate in evaluator.judge(records, "trained") if gate.margin is not None]
    assert list(figures.values()) == pytest.approx([min(g.margin for g in gates), *(g.value for g in gates)])
    evaluate(run)
    assert {"eval/score", "eval/tail_perplexity"} < figures.keys()

    with run.metrics.open("a") as file:
        file.write(json.dumps({"step": 16, "stage": 1, **figures}) + "\n")
    assert "Gates during training" not in run.report.read_text()
    write_report([run.path], run.report)
    assert "Gates during training" in run.report.read_text()


def test_a_job_leaves_out_an_evaluation_that_would_not_fit(released):
    run = released()
    needed = plan_of(run, "eval.lengths=128k").evaluation_bytes
    assert needed > 131072 * 2 * 2 * 8 * 4  # the cache alone
    fitting = [suite_for(plan_of(run, "eval.lengths=128k", f"memory.gib={x * needed / 2**30}")) for x in (0.99, 1.01)]
    assert [suite is not None for suite in fitting] == [False, True]


@pytest.mark.parametrize("name", ["<img src=x>", "a: [b](c) |\n---\n`d`"])
def test_names_stay_text_in_the_card(released, tmp_path, name):
    run = released()
    jsonl(tmp_path / f"{name}.jsonl", [{"text": text} for text in tiny.documents(5, seed=3)])
    found, recipe = evaluate(run, "untrained=false", data=[f"{name}.jsonl"]), run.read_recipe()
    found["gates"][0]["corpus"] = f"{name}.jsonl"  # a recipe may call a corpus anything
    write_card(tmp_path, recipe.model_copy(update={"model": name}), read_spec(recipe), 16, found)
    _, header, body = (tmp_path / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header).keys() == {"library_name", "tags"}
    shown = {"<img src=x>": "&lt;img src=x&gt;"}.get(name, r"a: \[b\](c) \| --- \`d\`")
    assert body.startswith(f"# {shown}, extended to 256 tokens\n")
    assert f"| short_accuracy on {shown}.jsonl " in body
    assert ("<img" not in body, "--max-model-len 256" in body, str(RELEASE) not in body) == (True, True, True)
