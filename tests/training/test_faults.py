"""Jobs that are killed, stopped and damaged end with the weights of one that was not."""

import json
import os
import re
import resource
import shutil
import signal

import numpy as np
import pytest
import safetensors.torch
import torch

import linearard_dist as ld
from linearard_dist.config.reader import load_recipe
from linearard_dist.errors import InputError, JobError, RankLostError
from linearard_dist.launchers import process
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.planning.planner import make_plan
from linearard_dist.runs import checkpoints
from linearard_dist.runs.folder import RunFolder
from linearard_dist.training.worker import explain
from tests.data.helpers import samples_of
from tests.support import jobs, tiny
from tests.support.jobs import layout

STAGES = [
    {"seq_len": 24, "batch": 2, "steps": 14, "lr": 1e-3, "loss": {"relation": 1, "logit": 1}, "skip": 0.5},
    {"seq_len": 50, "batch": 2, "steps": 16, "lr": 5e-4, "loss": {"relation": 1, "lm": 1}},
]
SETTINGS = {"stages": STAGES, "checkpoint": {"every": 4, "keep": 9}, "parallel": {"teachers": 1, "students": 2}}
H100 = Hardware("cuda", 80, True)
DROPOUT = {"tune": {"method": "lora", "rank": 3, "dropout": 0.1}, "precision": "bf16"}


@pytest.fixture(scope="module")
def reference(assets, tmp_path_factory):
    return jobs.train(assets.recipe(tmp_path_factory.mktemp("reference"), **SETTINGS))


def send(run, rank, number):
    os.kill(jobs.ranks(run)[rank]["pid"], number)


def test_resuming_twice_after_a_student_and_a_teacher_are_killed(assets, tmp_path):
    """With LoRA's dropout and bf16, so that the random state and the fp32 master weights must come back too."""
    expected = jobs.train(assets.recipe(tmp_path / "whole", **SETTINGS, **DROPOUT))
    recipe = assets.recipe(tmp_path / "run", **SETTINGS, **DROPOUT)
    run = RunFolder(recipe.output)
    for step, rank, name in ((6, 1, r"student 1 \(rank 1\)"), (17, 2, r"teacher 0 \(rank 2\)")):
        with jobs.training(recipe) as job:
            jobs.wait_for_step(run, step)
            send(run, rank, signal.SIGKILL)
        with pytest.raises(RankLostError, match=f"{name} was killed by SIGKILL"):
            job.result()
        assert all(jobs.is_gone(entry["pid"]) for entry in jobs.ranks(run))
    jobs.assert_identical(jobs.train(recipe), expected)


def test_a_kill_in_the_middle_of_a_checkpoint(assets, tmp_path, reference):
    recipe = assets.recipe(tmp_path, "checkpoint={every: 1, keep: 2}", **SETTINGS)
    run = RunFolder(tmp_path)
    with jobs.training(recipe):
        jobs.wait_for_step(run, 3)
        lead = jobs.ranks(run)[0]["pid"]
        while True:
            jobs.wait_until(lambda: any(run.checkpoints.glob(".*.partial")), pause=0)
            os.kill(lead, signal.SIGSTOP)
            jobs.wait_until(lambda: jobs.is_stopped(lead))
            if any(run.checkpoints.glob(".*.partial")):
                break
            os.kill(lead, signal.SIGCONT)
        os.kill(lead, signal.SIGKILL)
    jobs.assert_identical(jobs.train(recipe), reference)
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["step-000029", "step-000030"]


def test_damaged_checkpoints_are_passed_over_on_another_layout(assets, tmp_path, reference, caplog):
    run = jobs.cut_back(reference, tmp_path, 24)
    (run.checkpoint(24) / "manifest.json").write_text('{"format": 1, "ste')
    (run.checkpoint(20) / "state-00000.safetensors").unlink()
    with (run.checkpoint(16) / "state-00000.safetensors").open("r+b") as file:
        file.seek(-3, os.SEEK_END)
        file.write(b"\x55")
    with run.metrics.open("a") as file:
        file.write('{"step": 31, "lo')
    assert checkpoints.latest(run).step == 12
    assert caplog.text.count("is damaged") == 3
    jobs.assert_agree(jobs.train(assets.recipe(run.path, *layout(0, 3, 3), **SETTINGS)), reference)


def test_resuming_with_offload_at_a_size_that_the_weights_do_not_divide(assets, tmp_path, reference):
    run = jobs.cut_back(reference, tmp_path, 28)
    overrides = [*layout(0, 5), "deepspeed=ds_configs/zero3_offload.json"]
    jobs.assert_agree(jobs.train(assets.recipe(run.path, *overrides, **SETTINGS)), reference)


def test_another_recipe_data_model_or_format_is_refused_and_nothing_changes(assets, tmp_path, reference):
    run = jobs.cut_back(reference, tmp_path, 8)
    (tmp_path / "other.jsonl").write_text(assets.text.read_text().replace("a", "b"))
    before = jobs.snapshot(run.path)
    for override, message in [
        ("stages.1.lr=1e-4", "stages.1.lr was 0.0005, now 0.0001"),
        (f"data.source={tmp_path / 'other.jsonl'}", "this is not the data"),
        (f"model={assets.model(initializer_range=0.1)}", "this is not the model"),
    ]:
        with pytest.raises(InputError, match=message):
            jobs.train(assets.recipe(run.path, override, *layout(0, 1), **SETTINGS))
        assert jobs.snapshot(run.path) == before
    run.manifest.write_text(json.dumps(run.read_manifest() | {"format": 99}))
    with pytest.raises(InputError, match="has format 99"):
        jobs.train(assets.recipe(run.path, **SETTINGS))
    run.manifest.unlink()
    with pytest.raises(InputError, match="is not part of a run"):
        jobs.train(assets.recipe(run.path, **SETTINGS))


def test_a_second_job_is_refused_and_a_stalled_peer_is_named(assets, tmp_path):
    recipe, run = assets.recipe(tmp_path, "stages.0.steps=5000", "data.repeat=true", **SETTINGS), RunFolder(tmp_path)
    with jobs.training(
        recipe.model_copy(update={"parallel": recipe.parallel.model_copy(update={"timeout": 8})})
    ) as job:
        jobs.wait_for_step(run, 1)
        with pytest.raises(InputError, match="another job is running"):
            jobs.train(assets.recipe(tmp_path, "stages.0.steps=5000", "data.repeat=true", *layout(0, 1), **SETTINGS))
        assert not job.done()
        send(run, 1, signal.SIGSTOP)
    with pytest.raises(RankLostError, match=r"student 1 \(rank 1\) has stalled"):
        job.result()
    assert all(jobs.is_gone(entry["pid"]) for entry in jobs.ranks(run))


def test_sigterm_to_any_one_rank_leaves_a_checkpoint_that_resumes_to_the_same_bits(assets, tmp_path, reference):
    recipe, run = assets.recipe(tmp_path, "checkpoint.every=0", **SETTINGS), RunFolder(tmp_path)
    with jobs.training(recipe) as job:
        jobs.wait_for_step(run, 1)
        send(run, 2, signal.SIGTERM)
    with pytest.raises(JobError, match=f"checkpoint at step {len(jobs.figures(run))}"):
        job.result()
    jobs.assert_identical(jobs.train(recipe), reference)


@pytest.mark.parametrize(("room", "path"), [(100_000, "checkpoints/step-0000"), (1000, "metrics.jsonl")])
def test_a_disk_that_takes_no_more_is_named_once_and_leaves_the_last_checkpoint(assets, tmp_path, room, path):
    run = RunFolder(tmp_path)
    with jobs.training(assets.recipe(tmp_path, "checkpoint.keep=1", **SETTINGS)) as job:
        jobs.wait_until(run.checkpoint(4).exists)
        resource.prlimit(jobs.ranks(run)[0]["pid"], resource.RLIMIT_FSIZE, (room, room))
    with pytest.raises(JobError, match=f"cannot write {tmp_path}/{path}.*: the disk is full") as failure:
        job.result()
    assert not failure.value.retry
    assert [path.name for path in run.checkpoints.iterdir()] == [checkpoints.latest(run).path.name]
    assert ld.Run(tmp_path).status["error"] == str(failure.value)


def test_an_output_that_can_no_longer_be_written_is_named(assets, tmp_path):
    run = RunFolder(tmp_path)
    with jobs.training(assets.recipe(tmp_path, **jobs.ENDLESS)) as job:
        jobs.wait_for_step(run, 2)
        (events,) = run.tensorboard.iterdir()
        (tmp_path / "link").symlink_to("/dev/full")  # permissions would not stop root
        (tmp_path / "link").replace(events)
    with pytest.raises(JobError, match=f"cannot write {events}: the disk is full"):
        job.result()


def test_a_loss_that_is_not_finite_stops_the_job(assets, tmp_path):
    model = shutil.copytree(assets.model("qwen3"), tmp_path / "model")
    tensors = safetensors.torch.load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][9] = torch.nan
    safetensors.torch.save_file(tensors, model / "model.safetensors")
    ids = np.full((9, 24), 5) + np.arange(24) % 3
    ids[:, 1] += 10 * np.arange(9)  # no two are alike, and the last is held out
    overrides = [f"data.source={tmp_path / 'ids.json'}", "checkpoint.every=1", "stages.0.batch=1", "stages.0.steps=8"]
    (tmp_path / "ids.json").write_text(json.dumps([{"input_ids": row} for row in ids.tolist()]))
    third = samples_of(assets.recipe(tmp_path / "trial", *overrides))[2].tokens
    ids[ids[:, 1] == third[1], 7] = 9
    (tmp_path / "ids.json").write_text(json.dumps([{"input_ids": row} for row in ids.tolist()]))
    recipe = assets.recipe(tmp_path / "run", *overrides, model=model)
    with pytest.raises(JobError, match="step 3: the loss or its gradient is not finite"):
        process.call("tests.support.hindered:with_late_checkpoints", recipe, 0.3)
    run = RunFolder(tmp_path / "run")
    assert (checkpoints.latest(run).step, len(jobs.figures(run))) == (2, 2)
    assert all(weight.isfinite().all() for weight in jobs.weights(run).values())


def test_each_remedy_for_running_out_of_gpu_memory_is_a_setting_that_needs_less():
    error = explain(torch.OutOfMemoryError("CUDA out of memory"), "student 3 (rank 3)")
    assert "student 3" in str(error)
    assert not error.retry

    def peak(*overrides):
        lavish = ["tune.method=qkv", "memory={recompute: none, frozen: resident}", "stages.0.micro_batch=1"]
        shape = f"model={jobs.ROOT / 'benchmarks/shapes/llama3-8b'}"
        plan = make_plan(load_recipe(tiny.LORA_8B, [shape, *lavish, *layout(0, 8), *overrides]), 8, H100)
        return plan.batch_plans[0].student_bytes

    remedies = re.findall(r"[\w.]+=[\w./]+\w", str(error))
    assert len(remedies) >= 4
    assert [remedy for remedy in remedies if peak(remedy) >= peak()] == []


def test_a_misspelt_deepspeed_key_is_bad_input(assets, tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3, "overlap_com": true}}')
    with pytest.raises(InputError, match=r"DeepSpeed rejects .*overlap_com"):
        jobs.train(assets.recipe(tmp_path / "run", f"deepspeed={tmp_path / 'ds.json'}"))


@pytest.mark.parametrize(("every", "saved"), [(50, [1, 2, 3]), (0, [3])])
def test_slow_steps_are_saved_by_time_unless_checkpoints_are_off(assets, tmp_path, every, saved):
    settings = {"every": every, "minutes": 1e-9, "keep": 9}
    run = jobs.train(assets.recipe(tmp_path, *layout(0, 2), checkpoint=settings))
    assert checkpoints.saved(run) == [run.checkpoint(step) for step in saved]
