"""`srun python launch/train.py`, by the variables that Slurm sets."""

import os
import signal
import subprocess
import sys

import pytest

from linearard_dist.launchers import environment, slurm
from linearard_dist.runs import status_file
from linearard_dist.runs.folder import RunFolder
from tests.support import jobs

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "16"}
STEP = BATCH_SCRIPT | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("solo", "solo"), ("a,b", "a"), ("gpu[07-09,12],big1", "gpu07"), ("r[2,4]n[01-08]-ib,x[1-2]", "r2n01-ib")],
)
def test_the_first_host_of_a_compressed_list(hosts, first):
    assert slurm.first_host(hosts) == first


def test_only_a_task_of_srun_that_has_no_other_launcher_takes_its_rank_from_slurm():
    assert slurm.torchrun_variables(BATCH_SCRIPT) == slurm.torchrun_variables(STEP | {"RANK": "5"}) == {}
    assert slurm.torchrun_variables(STEP | {"MASTER_ADDR": "head", "SLURM_LOCALID": "3"}).items() >= {
        ("MASTER_ADDR", "head"),
        ("LOCAL_RANK", "3"),
        ("WORLD_SIZE", "2"),
    }
    changes = ({}, {"SLURM_JOB_ID": "8"}, {"SLURM_STEP_ID": "1"})
    assert len({slurm.torchrun_variables(STEP | change)["MASTER_PORT"] for change in changes}) == 3


@pytest.mark.parametrize("name", ["HF_TOKEN", "GOOGLE_APPLICATION_CREDENTIALS", "AZURE_STORAGE_ACCOUNT_KEY"])
def test_tokens_reach_rays_workers_and_stay_off_the_ranks_store(monkeypatch, name):
    monkeypatch.setenv(name, "secret")
    assert (
        name
        in environment.variables_to_forward(secrets=True).keys()
        - environment.variables_to_forward(secrets=False).keys()
    )


def test_two_tasks_make_a_job_and_the_second_gets_the_first_ones_hub(assets, recipe_file, local_run, tmp_path):
    commit, cached = "0" * 40, tmp_path / "hub-home/hub/models--tests--tiny"
    for folder in ("refs", "snapshots"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text(commit)
    (cached / "snapshots" / commit).symlink_to(assets.model())
    overrides = [f"output={tmp_path / 'run'}", "parallel={}", "model=tests/tiny"]
    shared = {name: value for name, value in os.environ.items() if name not in ("HF_HOME", "HF_HUB_CACHE")} | STEP
    shared["SLURM_JOB_ID"] = str(os.getpid())
    tasks = [
        subprocess.Popen([sys.executable, jobs.ROOT / "launch/train.py", recipe_file, *overrides], env=shared | own)
        for own in ({"HF_HOME": str(tmp_path / "hub-home")}, {"SLURM_PROCID": "1", "SLURM_LOCALID": "1"})
    ]
    assert [task.wait() for task in tasks] == [0, 0]
    assert [entry["pid"] for entry in jobs.ranks(RunFolder(tmp_path / "run"))] == [task.pid for task in tasks]
    jobs.assert_agree(RunFolder(tmp_path / "run"), local_run)


def test_the_batch_script_requeues_a_job_that_is_signalled_while_the_teacher_generates(assets, tmp_path):
    run = RunFolder(tmp_path / "run")
    recipe = assets.recipe_file(run.path, model="roomy", rope={"target_length": 512}, stages="auto")
    stand_ins = {"srun": 'shift 2 && exec "$@"', "scontrol": f'echo "$@" > {tmp_path}/scontrol.log'}
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = STEP | {"SLURM_STEP_NUM_TASKS": "1", "MASTER_PORT": str(jobs.free_port())}
    variables["PATH"] = f"{tmp_path}:{jobs.BIN}:{os.environ['PATH']}"
    command = ["bash", "launch/train.sbatch", recipe, run.path]
    with subprocess.Popen(command, cwd=jobs.ROOT, env=os.environ | variables, stdout=subprocess.PIPE) as script:
        assert any(b"Generating" in line for line in script.stdout)
        os.kill(status_file.load_launch(run)["pid"], signal.SIGTERM)
        script.communicate()
    assert not run.recipe.exists()
    assert (tmp_path / "scontrol.log").read_text() == "requeue 7\n"
