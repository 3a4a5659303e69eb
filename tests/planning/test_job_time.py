"""The plan's time of a whole job, and its summary."""

import json
import logging

import pytest

from linearard_dist import actions
from linearard_dist.extend.request import load_request
from tests.support.jobs import ROOT

SHAPES = ROOT / "benchmarks/shapes"
MEASURED = json.loads((ROOT / "benchmarks/results/extend.json").read_text())["results"]
SMOLLM2_135M = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9,
                "num_key_value_heads": 3}  # fmt: skip


@pytest.fixture
def plan(tmp_path):
    def plan(*overrides, model=SHAPES / "smollm2-1.7b", gpus=1):
        keys = {"model": model, "output": tmp_path / "run", "rope": {"target_length": "32k"}, "stages": "auto"}
        return actions.plan(load_request(keys, overrides), gpus, 8, 80)

    return plan


@pytest.mark.parametrize(("row", "shape"), [("135M", SMOLLM2_135M), ("1.7B", {})])
def test_the_total_agrees_with_the_measured_command(plan, tmp_path, row, shape):
    config = json.loads((SHAPES / "smollm2-1.7b/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | shape))
    (seconds,) = [result["seconds"] for result in MEASURED if result["row"] == row]
    assert plan(model=tmp_path)["total_hours"] * 3600 == pytest.approx(seconds, rel=0.3)


@pytest.mark.parametrize(
    "override", ["eval.untrained=false", "eval.enabled=false", "auto.calibrate=false", "checkpoint.every=0"]
)
def test_a_phase_that_is_left_out_shortens_the_total_and_not_the_steps(plan, override):
    whole, shorter = plan(), plan(override)
    assert whole["hours"] == shorter["hours"] < shorter["total_hours"] < whole["total_hours"]


def test_the_summary_comes_first_and_has_the_warnings_of_the_json(plan, caplog):
    caplog.set_level(logging.INFO)
    found = plan("tune.rank=8", "parallel={teachers: 0, students: 3, sequence: 1}", gpus=2)
    summary = caplog.messages[1].split("\n\n")[0].splitlines()
    assert [line.split()[0] for line in summary[:6]] == ["Model", "Length", "Budget", "Layout", "Fits", "Time"]
    assert [line.removeprefix("Warning").strip() for line in summary[6:]] == found["warnings"]
    for words in ("some will idle", "tune.rank has no effect", "makes 3 ranks on 2 GPUs"):
        assert any(words in warning for warning in found["warnings"])
