"""Batches that share a pass train as they do in passes of their own."""

import json

import numpy as np
import pytest

from linearard_dist.parallel.hardware import Hardware
from linearard_dist.planning.planner import make_plan
from linearard_dist.planning.schedule import steps
from tests.support import jobs, tiny
from tests.support.jobs import layout

# The first needs no teacher. The others differ in their taps, positions, documents and rows.
BATCHES = [
    {"batch": 2, "loss": {"lm": 1}, "corpora": {"text": 1}, "skip": 0.5},
    {"batch": 3, "loss": tiny.ALL_TERMS, "corpora": {"packed": 1}},
    {"batch": 1, "loss": {"relation": 1}, "corpora": {"text": 1}, "layers": [0], "skip": 1,
     "relation_positions": "teacher"},
    {"batch": 2, "loss": {"relation": 1, "logit": 2}, "corpora": {"text": 1}, "layers": "all"},
]  # fmt: skip


def recipe_for(assets, folder, *overrides, model, **batch_keys):
    rng = np.random.default_rng(0)
    rows = [{"input_ids": rng.integers(2, 300, length).tolist()} for length in [3, 5, 9, 14, 20] * 20]
    source = folder.with_suffix(".jsonl")
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    corpora = {"packed": {"source": str(source), "boundaries": True}, "text": {"source": str(source)}}
    main, *mix = ({"seq_len": 29} | batch | batch_keys for batch in BATCHES)
    stages = [main | {"steps": 2, "lr": 1e-3, "warmup": 1, "mix": mix}]
    return assets.recipe(folder, *overrides, model=model, data={"corpora": corpora}, stages=stages)


def passes_in_a_step(recipe, ranks):
    plan = make_plan(recipe, ranks, Hardware("cpu", 8, False))
    return len(next(steps(plan)).passes(0, plan.layout.replicas))


def test_losses_and_weights_are_those_of_separate_passes(assets, tmp_path):
    """Gemma 3 has a second RoPE, and the second replica has no sample of the third batch."""
    separate = recipe_for(assets, tmp_path / "separate", model="gemma3", micro_batch=3)
    shared = recipe_for(assets, tmp_path / "shared", *layout(0, 2), "memory.frozen=resident", model="gemma3")
    assert passes_in_a_step(separate, 1) == 4
    assert passes_in_a_step(shared, 2) == 1
    jobs.assert_agree(jobs.train(shared), jobs.train(separate))


@pytest.mark.gpu
def test_the_kernels_take_the_rows_of_a_shared_pass(assets, tmp_path):
    separate = recipe_for(assets, tmp_path / "separate", *layout(0, 1), "precision=bf16", model="wide", micro_batch=3)
    shared = recipe_for(assets, tmp_path / "shared", *layout(0, 1), "precision=bf16", model="wide")
    assert passes_in_a_step(shared, 1) == 1
    expected = jobs.figures(jobs.train(separate))[0]
    assert jobs.figures(jobs.train(shared))[0] == pytest.approx(expected, rel=5e-2, abs=1e-4)
