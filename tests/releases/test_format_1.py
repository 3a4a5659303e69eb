"""What 36f4e48 wrote opens whole, and gives that release's results."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml

import linearard_dist as ld
from linearard_dist.runs.folder import RunFolder
from tests.support import jobs

RELEASE = Path(__file__).parent / "format-1"


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for path in tmp_path.glob("*/recipe.yaml"):
        path.write_text(path.read_text().replace("/srv/format-1", str(tmp_path)))
        (path.parent / "tokens.npy").touch()  # git keeps no times, and a run is younger than its data
    monkeypatch.chdir(tmp_path)


def assert_same_model(folder, expected):
    ours, theirs = (safetensors.torch.load_file(path / "model.safetensors") for path in (folder, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)  # another processor may round otherwise
    ours, theirs = (json.loads((path / "config.json").read_text()) for path in (folder, expected))
    assert ours | {"transformers_version": None} == theirs | {"transformers_version": None}


@pytest.mark.parametrize("name", ["qkv", "lora", "padded"])
def test_a_run_that_was_cut_off_resumes_to_the_same_weights(name):
    assert ld.Run(f"{name}-cut").status["state"] == "stopped"
    run, expected = ld.train(f"{name}.yaml", f"output={name}-cut"), RunFolder(RELEASE / name)
    jobs.assert_agree(RunFolder(run.path), expected, rel=1e-5, weights_within=1e-6)
    assert_same_model(run.model, expected.model)
    assert "Resuming after step 8 of 16" in (run.path / "run.log").read_text()
    assert RunFolder(run.path).fingerprint("model").version == 2
    if expected.evaluation.exists():
        theirs = json.loads(expected.evaluation.read_text())
        assert run.evaluation["verdict"]["headline"] == theirs["verdict"]["headline"]


@pytest.mark.parametrize("name", ["qkv", "lora"])
def test_a_finished_run_exports_the_same_model_and_stays_finished(name):
    assert ld.Run(name).status["state"] == "done"
    assert_same_model(ld.export(name), RELEASE / name / "model")
    before = Path(name, "model/model.safetensors").stat()
    run = ld.train(f"{name}.yaml", "eval.enabled=false")
    assert (run.model / "model.safetensors").stat().st_ino == before.st_ino
    assert run.metrics == ld.Run(RELEASE / name).metrics


def test_a_finished_run_with_no_checkpoint_left_stays_finished():
    shutil.rmtree("qkv/checkpoints")
    assert ld.train("qkv.yaml", "eval.enabled=false").metrics == ld.Run(RELEASE / "qkv").metrics


def test_an_early_model_that_the_release_called_done_is_replaced():
    early = ld.export("qkv-cut")
    (early / "linearard.json").unlink()
    shutil.rmtree("qkv/model")
    early.rename("qkv/model")
    assert_same_model(ld.train("qkv.yaml", "eval.enabled=false").model, RELEASE / "qkv/model")


def test_a_finished_run_takes_a_further_stage():
    recipe = yaml.safe_load(Path("lora.yaml").read_text())
    recipe["stages"].append({"seq_len": 30, "steps": 2, "lr": 1e-3})
    run = ld.train(recipe)
    assert run.metrics[:16] == ld.Run(RELEASE / "lora").metrics
    assert (run.status["state"], run.status["step"]) == ("done", 18)


def test_another_base_is_refused():
    config = Path("base/config.json")
    config.write_text(config.read_text().replace("10000.0", "20000.0"))
    with pytest.raises(ld.InputError, match="not the model that the run began with"):
        ld.train("qkv.yaml", "output=qkv-cut")
