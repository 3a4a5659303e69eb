"""Larger jobs get larger batches, within the same tokens."""

import pytest

from linearard_dist.extend.batch_growth import with_grown_batches
from linearard_dist.extend.request import load_request
from linearard_dist.extend.resolve import resolve_without_weights
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.planning.planner import make_plan
from linearard_dist.runs.folder import RunFolder
from tests.support.jobs import ROOT

HEADS = 64


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    run = RunFolder(tmp_path_factory.mktemp("run"))
    keys = {"model": ROOT / "benchmarks/shapes/llama3-70b", "rope": {"target_length": "32k"}, "stages": "auto"}
    return resolve_without_weights(load_request(keys | {"output": run.path}), run).recipe


def test_a_70b_model_keeps_32_gpus_busy_within_its_budget(recipe):
    grown = with_grown_batches(recipe, 32, HEADS)
    before, after = (make_plan(each, 32, Hardware.planned(32, 32, 8, 80)) for each in (recipe, grown))
    assert before.utilization < 0.7 <= after.utilization
    assert after.training_fits
    assert 0.95 * recipe.tokens < grown.tokens <= recipe.tokens


def test_one_node_keeps_the_recipe_and_a_huge_job_keeps_enough_steps(recipe):
    assert with_grown_batches(recipe, 8, HEADS) == recipe
    short, long = with_grown_batches(recipe, 4096, HEADS).stages
    assert 24 <= short.steps < 48
    assert 12 <= long.steps < 24
