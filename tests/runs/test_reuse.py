"""A run reuses the teacher's text and scores from a sibling, and only what it would have computed itself."""

import logging
import os
import shutil
from pathlib import Path

import pytest
import torch

from linearard_dist.evaluation import results
from linearard_dist.evaluation.models import EvaluatedModel
from linearard_dist.extend import loading, synthetic_files
from linearard_dist.extend.sampling_pool import SamplingPool
from linearard_dist.models import hub
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.planning.planner import make_plan
from linearard_dist.runs import reuse, token_preparation
from linearard_dist.runs.folder import RunFolder
from linearard_dist.training.job_evaluation import JobEvaluation
from tests.evaluation.test_keeping import ONE_INFO, ONE_RANK
from tests.support import jobs, tiny

CPU = Hardware("cpu", 8, False)
CORPORA = ("auto-text", "auto-records")
EVAL = {"short_len": 16, "short_windows": 2, "lengths": [32], "long_windows": 1, "samples": 0}
NAME = Path("file")


@pytest.fixture(autouse=True)
def switched_on(monkeypatch, caplog):
    monkeypatch.delenv(reuse.SWITCH)
    caplog.set_level(logging.INFO)


@pytest.mark.parametrize(
    "change",
    [
        lambda sibling, _: (sibling / NAME).write_text("edited"),
        lambda sibling, _: (sibling / NAME).unlink(),
        lambda sibling, _: (sibling / ".file.reusable").write_bytes(b"\xff"),
        lambda sibling, _: reuse.offer(sibling / NAME, "another key"),
        lambda _, patch: patch.setattr(reuse, "_code_key", lambda: "another release"),
        lambda sibling, patch: patch.setattr(os, "getuid", lambda: sibling.stat().st_uid + 1),
        lambda _, patch: patch.setenv(reuse.SWITCH, "0"),
    ],
    ids=["edited", "deleted", "damaged checksum", "key", "code", "user", "switched off"],
)
def test_a_sibling_is_skipped_unless_it_offers_the_very_same(tmp_path, monkeypatch, change):
    sibling = tmp_path / "first"
    sibling.mkdir()
    (sibling / NAME).write_text("text")
    reuse.offer(sibling / NAME, "key")
    (tmp_path / "notes.txt").touch()
    (tmp_path / "broken link").symlink_to("nowhere")
    assert list(reuse.from_siblings(tmp_path / "second", [NAME], "key")) == [(sibling, [b"text"])]
    change(sibling, monkeypatch)
    assert list(reuse.from_siblings(tmp_path / "second", [NAME], "key")) == []


def test_the_teachers_text_is_generated_once_for_each_model_seed_size_and_precision(
    assets, tmp_path, monkeypatch, caplog
):
    loaded = []
    load = hub.load_model
    monkeypatch.setattr(hub, "load_model", lambda *given: loaded.append(1) or load(*given))

    def write(name, *overrides, model=None):
        """Return the files' contents, and whether the teacher was loaded to generate them."""
        corpora = {corpus: {"source": str(assets.text)} for corpus in CORPORA}
        stage = {"seq_len": 24, "steps": 3, "lr": 1e-3, "corpora": dict.fromkeys(CORPORA, 1)}
        keys = {"model": model or "llama", "data": {"corpora": corpora}, "stages": [stage]}
        recipe = assets.recipe(tmp_path / name, *overrides, **keys)
        plan = make_plan(recipe, 1, CPU)
        loaded.clear()
        devices = [torch.device("cpu")]
        sampling = SamplingPool(devices).sampling(loading.Models(plan, devices))
        folder = tmp_path / name / "sampled"
        paths = synthetic_files.write_synthetic_corpora(sampling, tiny.tokenizer(), plan, CORPORA, folder)
        assert all(path.is_relative_to(tmp_path / name) for path in paths.values())
        return [path.read_bytes() for path in paths.values()], bool(loaded)

    text, _ = write("first")
    moved = shutil.copytree(assets.model(), tmp_path / "base")
    assert write("second", "rope.factor=8", model=moved) == (text, False)
    assert f"Reusing the teacher's text from {tmp_path / 'first'}" in caplog.text
    shutil.rmtree(tmp_path / "first")
    assert write("third") == (text, False)

    (moved / "chat_template.jinja").write_text("{{ messages[0] }}")
    assert write("template", model=moved)[1]
    assert write("weights", model=assets.model(initializer_range=0.1))[1]
    assert write("seed", "seed=1")[1]
    assert write("size", "stages.0.steps=30")[1]
    assert write("precision", "precision=bf16")[1]

    assert write("third") == (text, False)
    monkeypatch.setattr(synthetic_files, "SAMPLER_VERSION", 0)
    assert write("third")[1]  # a run's own files do not stand in for those of another sampler


def test_scores_are_measured_once_and_each_run_keeps_its_own_copy(assets, tmp_path, monkeypatch, caplog):
    loaded = []
    load = EvaluatedModel.load
    monkeypatch.setattr(EvaluatedModel, "load", lambda model, *given: loaded.append(model) or load(model, *given))

    def start(name, *overrides):
        """Return the models that the job measures before it trains."""
        recipe = assets.recipe(tmp_path / name, *overrides, eval=EVAL)
        run = RunFolder(recipe.output)
        token_preparation.prepare(run, recipe, tiny.tokenizer(), 301, 500).save(run)
        run.record_start(recipe, "data", "model", "float32")
        loaded.clear()
        JobEvaluation(make_plan(recipe, 1, CPU), ONE_RANK, run, ONE_INFO).before()
        return ["teacher" if model.window else "untrained" for model in loaded]

    assert start("first") == ["teacher", "untrained"]
    before = jobs.snapshot(tmp_path / "first")
    assert start("second", "stages.0.lr=1e-5") == []
    assert f"Reusing the untrained student's scores from {tmp_path / 'first'}" in caplog.text
    assert jobs.snapshot(tmp_path / "first") == before
    assert results.read(tmp_path / "second/eval.json") == results.read(tmp_path / "first/eval.json")

    shutil.rmtree(tmp_path / "first")
    assert start("third", "rope.type=linear") == ["untrained"]
    for name in ("second", "third"):
        damaged = tmp_path / name / "eval.json"
        damaged.write_text(damaged.read_text().replace('"round"', '"ruond"'))
    assert start("fourth", "eval.untrained=false") == ["teacher"]
