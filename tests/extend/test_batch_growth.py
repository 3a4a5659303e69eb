"""Larger jobs get larger batches, within the same tokens."""

import logging

import pytest
import torch

from linearard_dist import actions
from linearard_dist.extend.batch_growth import with_grown_batches
from linearard_dist.extend.request import load_request
from linearard_dist.extend.rerun import record_request
from linearard_dist.extend.resolve import resolve, resolve_without_weights
from linearard_dist.extend.synthetic import SyntheticGenerator
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.planning.planner import make_plan
from linearard_dist.runs.folder import RunFolder
from tests.support.jobs import ROOT

HEADS = 64


@pytest.fixture(scope="module")
def request_70b(tmp_path_factory):
    keys = {"model": ROOT / "benchmarks/shapes/llama3-70b", "rope": {"target_length": "32k"}, "stages": "auto"}
    return load_request(keys | {"output": tmp_path_factory.mktemp("run")})


@pytest.fixture(scope="module")
def recipe(request_70b):
    return resolve_without_weights(request_70b, RunFolder(request_70b.output)).recipe


def test_the_plan_for_a_70b_model_keeps_32_gpus_busy_and_evaluates_in_the_job(request_70b, recipe, caplog):
    grown = resolve_without_weights(request_70b, RunFolder(request_70b.output), ranks=32).recipe
    before, after = (make_plan(each, 32, Hardware.planned(32, 32, 8, 80)) for each in (recipe, grown))
    assert before.utilization < 0.7 <= after.utilization
    assert 0.95 * recipe.tokens < grown.tokens <= recipe.tokens

    caplog.set_level(logging.INFO)
    found = actions.plan(request_70b, 32, 8, 80)
    assert f"{grown.tokens:,} tokens in {grown.steps} steps" in caplog.text
    assert "in the job, by 8 copies of the model. A copy needs 3 ranks" in caplog.text
    assert (found["fits"], found["eval_replicas"]) == (True, 8)
    assert not any("calibrate" in warning for warning in found["warnings"])
    assert "the calibration, which" in caplog.text


def test_one_node_keeps_the_recipe_and_a_huge_job_keeps_enough_steps(recipe):
    assert with_grown_batches(recipe, 8, HEADS) == recipe
    short, long = with_grown_batches(recipe, 4096, HEADS).stages
    assert 24 <= short.steps < 48
    assert 12 <= long.steps < 24


def test_a_job_grows_its_batches_and_resumes_with_them_on_any_number_of_ranks(assets, tmp_path, monkeypatch):
    monkeypatch.setattr(SyntheticGenerator, "generate", lambda *_: [{"text": "Hi."}])
    keys = {"rope": {"target_length": 512}, "stages": "auto", "auto": {"tokens": "200k", "calibrate": False}}
    request = assets.request(tmp_path, model="roomy", **keys)
    run = RunFolder(tmp_path)
    alone, grown = (resolve(request, run, torch.device("cpu"), Hardware("cpu", 8, False), ranks) for ranks in (1, 16))
    assert [stage.batch for stage in grown.stages] == [2 * stage.batch for stage in alone.stages]
    assert grown.data == alone.data

    run.record_start(grown, "tokens", "base", "float32", None)
    record_request(request, run)
    monkeypatch.setattr(RunFolder, "has_progress", lambda _: True)
    for ranks in (1, 64):
        assert resolve_without_weights(request, run, ranks=ranks).recipe.stages == grown.stages
