import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from linearard_dist.runs.history import read_metrics
from tests.support import jobs


def test_every_sink_gets_every_step(assets, tmp_path):
    run = jobs.train(assets.recipe(tmp_path, "wandb.project=tests"))
    rows = read_metrics(run)
    assert [(row["step"], row["stage"], row["tokens"]) for row in rows] == [(1, 0, 96), (2, 0, 192), (3, 0, 288)]
    assert {"loss", "relation", "qq", "kk", "vv", "grad_norm", "lr", "tokens_per_s"} <= rows[0].keys()
    events = EventAccumulator(str(run.tensorboard)).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in rows])
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(row["grad_norm"]).encode() in log.read_bytes() for row in rows)
    assert "deepspeed" in (tmp_path / "versions.json").read_text()
