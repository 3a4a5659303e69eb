import json
import subprocess
import sys
import zipfile

import pytest

from linearard_dist import cli
from tests.support import jobs


def run(capsys, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["linearard", *map(str, arguments)])
    with pytest.raises(SystemExit) as ending:
        cli.main()
    return ending.value.code, *capsys.readouterr()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train no-such-recipe", "no such recipe"),
        ("train demo stages.0.setps=3", "did you mean 'steps'"),
        ("plan demo model=./missing", "is not a folder"),
        ("eval ./missing", "is not a folder"),
        ("eval . smaples=3", "did you mean 'samples'"),
        ("extend m --to 4x --gpus 8", "go with --dry-run"),
        ("export .", "not a run folder"),
        ("status .", "not a run folder"),
        ("train demo output=https://host/x", "neither a folder nor in a bucket"),
        ("plan demo output=s3:/bucket/x", "neither a folder nor in a bucket"),
        ("eval . --output ftp://host/x", "neither a folder nor in a bucket"),
        ("report .", "no evaluation there"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(capsys, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, _, complaint = run(capsys, monkeypatch, *arguments.split())
    assert (status, len(complaint.splitlines()), list(tmp_path.iterdir())) == (2, 1, [])
    assert message in complaint


def test_plan_proposes_a_layout_from_a_config_alone(capsys, monkeypatch):
    model = f"model={jobs.ROOT / 'benchmarks/shapes/llama3-8b'}"
    status, text, _ = run(capsys, monkeypatch, "plan", "llama3-8b", model, "--gpus", 8)
    assert status == 0
    assert "(rank 7)" in text


def test_plan_gives_json_and_a_status_for_scripts(capsys, monkeypatch):
    words = ["plan", "llama3-8b", f"model={jobs.ROOT / 'benchmarks/shapes/llama3-70b'}", "--json", "--require"]
    status, text, _ = run(capsys, monkeypatch, *words, "--gpus", 32, "--gpus-per-node", 4)
    found = json.loads(text)
    assert (status, found["fits"], found["teachers"], found["students"]) == (0, True, 0, 32)
    assert found["total_hours"] > found["hours"] > 0
    assert found["disk_gib"] > 131
    status, text, _ = run(capsys, monkeypatch, *words, "--gpus", 1)
    assert (status, json.loads(text)["fits"]) == (3, False)


def test_a_dry_run_of_extend_is_the_plan_of_its_recipe_and_writes_nothing(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    model, options = jobs.ROOT / "benchmarks/shapes/llama3-8b", ["--gpus", 8, "--gpu-gib", 24, "--json"]
    status, text, said = run(capsys, monkeypatch, "extend", model, "--to", "32k", "--dry-run", *options)
    assert (status, "auto-quiz" in said, list(tmp_path.iterdir())) == (0, True, [])
    assert text == run(capsys, monkeypatch, "plan", "llama3-8b", f"model={model}", "data=null", *options)[1]


def test_help_imports_nothing_heavy():
    script = "import sys; from linearard_dist import cli; assert not {'torch', 'numpy'} & set(sys.modules); cli.main()"
    assert "train" in subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)


def test_the_wheel_carries_its_recipes_configs_and_template(assets, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, jobs.ROOT],
        check=True,
        capture_output=True,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    assert (tmp_path / "linearard_dist/evaluation/report.html.j2").exists()
    assert (tmp_path / "linearard_dist/runs/model_card.md.j2").exists()
    overrides = [f"model={assets.model('roomy')}", "deepspeed=ds_configs/zero3_offload.json"]
    text = subprocess.check_output(
        [sys.executable, "-m", "linearard_dist", "plan", "demo", *overrides], cwd=tmp_path, text=True
    )
    assert "256 native -> 1,024 target" in text
