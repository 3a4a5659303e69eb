"""An automatic recipe whose learning rate is far too high."""

import types

import pytest

import linearard_dist as ld
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.planning.planner import make_plan
from linearard_dist.runs import checkpoints
from linearard_dist.runs.folder import RunFolder
from linearard_dist.training.guard import CHECK_EVERY, Guard
from tests.support import jobs


def extend(assets, output, tokens, *overrides):
    keys = ["auto.calibrate=false", "eval.enabled=false", "checkpoint.every=5", *overrides]
    return ld.extend(assets.model("roomy"), *keys, to=512, data=[assets.text], tokens=tokens, output=output)


def test_all_ranks_begin_again_at_a_lower_rate_as_if_it_had_been_asked_for(assets, tmp_path):
    run = extend(assets, tmp_path / "high", "10k", "auto.lr=0.1", *jobs.layout(1, 2))
    retries = (run.path / "run.log").read_text().count("Beginning again, at a fifth of the learning rate")
    lr = RunFolder(run.path).read_recipe().stages[0].lr
    assert retries >= 1
    assert lr == pytest.approx(0.1 / 5**retries)
    assert [row["step"] for row in run.metrics] == list(range(1, len(run.metrics) + 1))
    direct = extend(assets, tmp_path / "low", "10k", f"auto.lr={lr}")
    jobs.assert_agree(RunFolder(direct.path), RunFolder(run.path))


def test_a_model_that_ends_worse_than_untrained_fails_the_job(assets, tmp_path):
    with pytest.raises(ld.JobError, match=r"worse than it was untrained: the KL .* has risen") as error:
        extend(assets, tmp_path, "4k", "auto.lr=0.1")  # too few steps to go back
    assert error.value.exit_status == 1


def test_a_checkpoint_that_is_finished_while_going_back_does_not_survive(assets, tmp_path):
    plan = make_plan(assets.recipe(tmp_path, "stages.0.steps=40"), 1, Hardware("cpu", 8, False))
    run = RunFolder(tmp_path)
    run.record_start(plan.recipe, "data", "model", "float32")
    told_to_go_back = types.SimpleNamespace(rank=0, broadcast=lambda *_: True, begin_attempt=lambda _: None)
    guard = Guard(plan, 0, run, told_to_go_back, enabled=True)
    steps = list(guard.attempt(before_going_back=lambda: run.checkpoint(CHECK_EVERY).mkdir(parents=True)))
    assert (len(steps), run.checkpoints.exists(), checkpoints.saved(run)) == (CHECK_EVERY, True, [])
