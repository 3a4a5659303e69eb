import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import threading

import pytest

import linearard_dist as ld
from linearard_dist.launchers import process
from linearard_dist.runs import checkpoints, listing, status_file
from linearard_dist.runs.folder import RunFolder
from tests.support import jobs
from tests.support.ray_cluster import HEAD, Cluster

SECOND = "127.0.0.3"
pytestmark = pytest.mark.xdist_group("ray")  # one cluster serves them all


@pytest.fixture(scope="module")
def cluster(s3):
    cluster = Cluster(s3.environment)
    try:
        cluster.add_node(HEAD, cpus=1)
        cluster.add_node(SECOND, cpus=2)
        yield cluster
    finally:
        cluster.close()


def test_the_test_cluster_gives_ray_and_aws_no_reason_to_ask_for_cloud_metadata(cluster, monkeypatch):
    from botocore.utils import IMDSFetcher
    from ray._common.usage import usage_lib

    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: "asked")  # and sends nothing
    description = f"{cluster.environment['HOME']}/ray_bootstrap_config.yaml"
    assert usage_lib.get_cluster_config_to_report(description).cloud_provider == "local"
    assert IMDSFetcher(env=cluster.environment)._disabled


def test_a_gpu_with_no_cpu_beside_it_is_not_counted():
    from linearard_dist.launchers.ray_train import worker_capacity

    assert worker_capacity([{"GPU": 1}, {"GPU": 8, "CPU": 64}, {"GPU": 8, "CPU": 6}], {"GPU": 1, "CPU": 2}) == 11


def test_a_cluster_that_is_too_small_says_so(cluster, recipe_file, tmp_path):
    status, log = cluster.submit(recipe_file, f"output={tmp_path}", "parallel.teachers=2", "--wait=1")()
    assert status != 0
    assert "needs 4 workers with 1 CPU each. The cluster's 2 nodes have room for 3" in log


def test_bad_input_that_a_worker_finds_is_not_retried(cluster, recipe_file, tmp_path):
    status, log = cluster.submit(recipe_file, f"output={tmp_path}", "stages.0.steps=9999", "parallel={}")()
    assert status != 0
    assert "Error: data.source: the recipe needs 649,935 tokens" in log
    assert "exit code 2" in log
    assert "Restart 1" not in log
    assert log.count("Traceback") == log.count("resource request for")  # Ray Train's own, on a busy machine


def test_an_output_that_ray_would_delete_is_refused(assets, tmp_path, monkeypatch):
    working_dir = tmp_path / "runtime_resources/working_dir_files/package"
    working_dir.mkdir(parents=True)
    monkeypatch.chdir(working_dir)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"metadata": {"job_submission_id": "mine"}}))
    for output in (None, working_dir / "run"):
        with pytest.raises(ld.InputError, match="Ray's copy of the working directory"):
            ld.extend(assets.model(), to="4x", output=output)
    assert list(working_dir.iterdir()) == []


def test_an_entrypoint_that_holds_gpus_runs_on_them(assets, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(process, "call", lambda function, _: calls.append(function.rpartition(".")[2]))
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"metadata": {"job_submission_id": "mine"}}))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    jobs.train(assets.recipe(tmp_path))
    monkeypatch.setenv("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES", "1")
    jobs.train(assets.recipe(tmp_path))
    assert calls == ["supervisor:supervise", "ray_train:run"]


@contextlib.contextmanager
def in_a_long_step(run):
    """Holds up the teacher, and so the student."""
    teacher = jobs.ranks(run)[1]["pid"]
    os.kill(teacher, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(teacher, signal.SIGCONT)


def test_extend_jobs_take_turns_and_a_stopped_one_ends_as_if_uninterrupted(cluster, assets, tmp_path, monkeypatch):
    working_dir, runs = tmp_path / "mine", tmp_path / "runs"
    working_dir.mkdir()
    shutil.copy(assets.text, working_dir / "text.jsonl")
    model = str(assets.model("roomy"))
    keys = ["auto.calibrate=false", "eval.enabled=false", *jobs.layout(1, 1)]  # 2 of 3 CPUs
    command = ["linearard", "extend", model, "--to", "512", "--tokens", "40k", "--data", "text.jsonl", *keys]

    def submit(name):
        by_time = "checkpoint={every: 1000, minutes: 0.005}"
        return cluster.submit_command(name, working_dir, *command, by_time, "--require", "--output", str(runs / name))

    def first_saved():
        return next((run for run in map(RunFolder, runs.glob("*")) if checkpoints.saved(run)), None)

    finish = {name: submit(name) for name in ("a", "b")}
    run = jobs.wait_until(first_saved, pause=0.1)
    with in_a_long_step(run):  # so that Ray kills the job, 3 seconds after asking it to stop
        first, second = sorted(listing.list_runs(str(runs)), key=lambda entry: -entry["step"])
        assert (first["state"], first["run"]) == ("running", str(runs / first["ray_job"]))
        assert (second["state"], second["steps"], second["run"]) == ("running", 0, str(runs / second["ray_job"]))
        cluster.stop_job(first["ray_job"])
        _, log = finish[first["ray_job"]]()
    assert "Stopped on request" not in log
    jobs.wait_until(lambda: all(jobs.is_gone(rank["pid"]) for rank in jobs.ranks(run)), pause=0.1)
    killed = ld.Run(run.path).status
    assert (killed["state"], killed["error"]) == ("stopped", None)
    saved = checkpoints.latest(run).step

    status, log = finish[second["ray_job"]]()
    assert (status != 0, "exit code 3" in log) == (True, True), log
    assert ld.Run(second["run"]).status["state"] == "done"

    # This time from a folder of the user's own, to which the workers must follow, and with time to save.
    again = shlex.join([*command, "checkpoint.every=0", "--output", f"../runs/{first['ray_job']}"])
    (working_dir / "again.sh").write_text(f"cd {working_dir} && exec {again}")
    finish_again = cluster.submit_command("again", working_dir, "sh", "again.sh", RAY_JOB_STOP_WAIT_TIME_S="120")
    jobs.wait_until(lambda: len(jobs.figures(run)) > killed["step"], pause=0.1)
    with in_a_long_step(run):
        cluster.stop_job("again")
        jobs.wait_until(lambda: (status_file.load_launch(run) or {}).get("state") == "stopped", pause=0.1)
    _, log = finish_again()
    stopped = ld.Run(run.path).status
    assert f"Resuming after step {saved} " in log
    assert f"Stopped on request, with a checkpoint at step {stopped['step']}." in log
    assert (stopped["state"], stopped["ray_job"]) == ("stopped", "again")

    monkeypatch.chdir(working_dir)
    ld.extend(model, *keys, to=512, tokens="40k", data=["text.jsonl"], output=run.path)
    jobs.assert_identical(run, RunFolder(second["run"]))


def test_nodes_that_share_only_a_bucket_survive_losing_a_teacher_and_the_students_node(
    cluster, s3, assets, recipe_file, local_run, tmp_path
):
    bucket, hosts, fault_lock = s3.new_bucket(), [], threading.Lock()
    s3.files.put_file(assets.text, f"{bucket}/text.jsonl")

    def kill(rank):
        ranks = json.loads(s3.files.cat(f"{bucket}/run/job.json"))["ranks"]
        hosts.append([entry["host"] for entry in ranks])
        os.kill(ranks[rank]["pid"], signal.SIGKILL)

    def replace_node():
        cluster.preempt_node(SECOND)
        cluster.add_node("127.0.0.4", cpus=2)

    faults = {16: lambda: kill(2), 24: replace_node}

    def inject_fault(method, path):
        """In the middle of a checkpoint, before its manifest has arrived."""
        if method != "PUT":  # a fault reads the bucket itself
            return False
        with fault_lock:  # the job's writes wait meanwhile
            if step := next((step for step in faults if f"step-{step:06d}/manifest" in path), None):
                faults.pop(step)()
        return bool(step)

    with s3.watched_by(inject_fault):
        status, log = cluster.submit(recipe_file, f"output={bucket}/run", f"data.source={bucket}/text.jsonl")()
    assert status == 0, log
    assert hosts[0] == [SECOND, SECOND, HEAD]
    assert re.search("Resuming after step 2[04] ", log), log
    assert all(words in log for words in ("Restart 2 of 3", "step 40/40")), log
    assert "teacher 0 (rank 2) died" in log
    s3.files.get(f"{bucket}/run", str(tmp_path / "run"), recursive=True)
    jobs.assert_identical(RunFolder(tmp_path / "run"), local_run)
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == (
        (local_run.model / "model.safetensors").read_bytes()
    )
