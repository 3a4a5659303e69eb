"""The layout that `plan` and the launchers choose, and the estimates to book hardware with."""

import json
import re

import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from linearard_dist.config.reader import load_recipe
from linearard_dist.config.schema import Parallel
from linearard_dist.models.spec import read_spec
from linearard_dist.parallel import groups
from linearard_dist.parallel.hardware import GIB, Hardware
from linearard_dist.parallel.layout import candidate_layouts, choose_world_size
from linearard_dist.planning import describe
from linearard_dist.planning.planner import choose_plan
from tests.support import jobs, tiny

SHAPES = {  # width, MLP, layers, heads, KV heads, vocabulary
    "135m": (576, 1536, 30, 9, 3, 49152),
    "1.7b": (2048, 8192, 24, 32, 32, 49152),
    "7b": (4096, 11008, 32, 32, 32, 32000),
    "8b": (4096, 14336, 32, 32, 8, 128256),
    "32b": (5120, 27648, 64, 40, 8, 152064),
    "70b": (8192, 28672, 80, 64, 8, 128256),
}
KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    specs = {}
    for name, shape in SHAPES.items():
        folder = tmp_path_factory.mktemp("shape")
        sizes = dict(zip(KEYS.split(), shape, strict=True))
        transformers.LlamaConfig(**sizes, max_position_embeddings=8192).save_pretrained(folder)
        specs[name] = read_spec(load_recipe(tiny.LORA_8B, [f"model={folder}", "rope.factor=128"]))

    def plan(shape, length, batch, gpus, *overrides, per_node=8):
        stages = f"stages=[{{seq_len: {length}, batch: {batch}, steps: 10, lr: 1}}]"
        recipe = load_recipe(tiny.LORA_8B, [stages, "eval.enabled=false", *overrides])
        size = choose_world_size(recipe.parallel, gpus)
        return choose_plan(recipe, size, Hardware.planned(size, gpus, per_node, 80), specs[shape])

    return plan


@settings(max_examples=30)
@example("70b", 32768, 1, 8, 8, "lora")
@example("70b", 2**18, 1, 64, 8, "lora")
@example("8b", 32768, 1, 32, 8, "lora")
@example("135m", 2**20, 4, 256, 8, "full")
@given(
    st.sampled_from(list(SHAPES)),
    st.sampled_from([2**power for power in range(12, 21)]),
    st.sampled_from([1, 3, 16, 256]),
    st.integers(1, 256),
    st.sampled_from([1, 4, 8]),
    st.sampled_from(["lora", "qkv", "full"]),
)
def test_the_chosen_layout_fits_if_any_does_and_stays_on_its_node_if_any_can(
    planned, shape, length, batch, gpus, per_node, method
):
    plan = planned(shape, length, batch, gpus, f"tune.method={method}", per_node=per_node)
    ranks = [groups.RankInfo(f"node-{process // per_node}", process, f"gpu-{process}") for process in range(gpus)]
    met = groups.common_hardware([(info, Hardware("cuda", 80, True)) for info in ranks])
    assert choose_plan(plan.recipe, gpus, met, plan.spec).layout == plan.layout

    def spans_nodes(layout):
        host = dict(zip(layout.place([info.host for info in ranks]), ranks, strict=True))
        return any(len({host[rank].host for rank in layout.group(replica)}) > 1 for replica in range(layout.replicas))

    def fits(layout):
        recipe = plan.recipe.model_copy(update={"parallel": Parallel(**vars(layout))})
        return choose_plan(recipe, gpus, met, plan.spec).fits

    others = candidate_layouts(Parallel(), gpus, plan.spec.heads)
    if not plan.fits:
        assert not any(map(fits, others))
    elif spans_nodes(plan.layout):
        assert not any(fits(layout) for layout in others if not spans_nodes(layout))


def test_teachers_get_ranks_of_their_own_or_the_plan_says_why_not(planned):
    assert planned("8b", 4096, 48, 6).layout.teachers == 2
    assert planned("8b", 4096, 48, 6, "stages.0.loss={lm: 1}").layout.teachers == 0
    assert "inside the students: on a rank of its own it would need 13" in describe.summary(planned("70b", 4096, 8, 16))
    assert "% longer" in describe.summary(planned("8b", 4096, 48, 2))
    assert "fewer students would have to keep" in describe.summary(planned("8b", 2**18, 1, 3))


def test_a_teacher_runs_a_round_of_micro_batches_ahead_if_it_has_the_room(planned):
    job = "8b", 2048, 48, 4, "parallel={teachers: 1, sequence: 1}", "stages.0.micro_batch=8"
    roomy, tight = planned(*job), planned(*job, "stages.0.layers=all", "memory.gib=24")
    assert 2 < tight.queue < roomy.queue == 24
    assert tight.batch_plans[0].teacher_bytes < tight.teacher_bytes <= tight.budget


def test_what_the_recipe_sets_is_kept(planned):
    assert planned("8b", 4096, 48, 32, "parallel.teachers=3").layout.teachers == 3
    assert not planned("70b", 4096, 8, 16, "parallel.teachers=2").fits
    assert "spans nodes" in describe.details(planned("8b", 4096, 1, 32, "parallel.sequence=16"))


def test_a_recipe_that_cannot_keep_the_gpus_busy_is_told_so(planned):
    (advised,) = re.findall(r"% busy: .* or use (\d+),", describe.details(planned("8b", 32768, 1, 64)))
    assert "% busy" not in describe.details(planned("8b", 32768, 1, int(advised)))
    assert "% busy" in describe.details(planned("8b", 32768, 1, 2 * int(advised)))
    assert "% busy" not in describe.details(planned("8b", 32768, 64, 64))


def test_loading_evaluation_and_export_must_fit_too(planned):
    copying = planned("70b", 4096, 64, 64, "tune.method=full", "parallel.teachers=0")
    assert copying.batch_plans[0].student_bytes < copying.budget < 131 * GIB < copying.student_bytes
    assert not copying.fits

    evaluating = planned("8b", 4096, 1, 1, "eval.enabled=true")  # at a target of 1M tokens
    assert (evaluating.training_fits, evaluating.fits) == (True, False)

    roomy = planned("70b", 4096, 8, 8)
    exporting = choose_plan(roomy.recipe, 8, roomy.hardware._replace(host_gib=128), roomy.spec)
    assert (roomy.fits, exporting.fits) == (True, False)


@pytest.mark.parametrize(("case", "job"), [("7b-4k", ("7b", 4096, 4, 1)), ("8b-32k-small", ("8b", 32768, 1, 1))])
def test_the_hours_agree_with_the_measured_steps(planned, case, job):
    results = json.loads((jobs.ROOT / "benchmarks/results/step.json").read_text())["results"]
    measured = next(row for row in results if row["case"] == case and row["loop"] == "student")
    plan = planned(*job, f"memory.recompute={measured['recomputed_layers']}")
    hours = plan.recipe.tokens / measured["tokens_per_s"] / 3600
    assert describe.as_json(plan)["hours"] == pytest.approx(hours, rel=0.2)


@pytest.mark.parametrize(
    ("shape", "gpus", "overrides", "resident"),
    [
        ("135m", 1, [], True),
        ("135m", 8, [], True),
        ("135m", 1, ["memory.frozen=sharded"], False),
        ("1.7b", 1, [], False),
        ("1.7b", 1, ["memory.frozen=resident"], True),
    ],
    ids=str,
)
def test_full_tuning_keeps_only_a_small_model_resident(planned, shape, gpus, overrides, resident):
    assert planned(shape, 4096, 8, gpus, "tune={method: full}", *overrides).memory.resident == resident


MIX = "stages.0.mix=[{seq_len: 4096, batch: 2}, {seq_len: 4096, loss: {lm: 1}}]"


@pytest.mark.parametrize(
    ("shape", "length", "batch", "overrides", "joins"),
    [
        ("135m", 4096, 2, [], [False, True, True]),
        ("135m", 8192, 1, [], [False, False, True]),
        ("135m", 4096, 6, [], [False, True, False]),
        ("135m", 4096, 2, ["stages.0.micro_batch=2"], [False, False, True]),
        ("135m", 4096, 2, ["memory.recompute=all"], [False, False, False]),
        ("135m", 4096, 2, ["memory.frozen=sharded"], [False, False, False]),
        ("135m", 4096, 2, ["parallel={teachers: 1, students: 1}"], [False, False, False]),
        ("1.7b", 4096, 2, [], [False, False, False]),
    ],
    ids=str,
)
def test_only_small_batches_of_one_length_share_a_pass(planned, shape, length, batch, overrides, joins):
    plan = planned(shape, length, batch, 1, MIX, *overrides)
    assert [batch_plan.joins_previous for batch_plan in plan.batch_plans] == joins


def test_a_shared_pass_is_planned_with_all_its_rows_and_only_within_the_budget(planned):
    shared = planned("135m", 4096, 2, 1, MIX).student_bytes
    assert shared > planned("135m", 4096, 5, 1).student_bytes
    tight = planned("135m", 4096, 2, 1, MIX, f"memory.gib={0.99 * shared / GIB}")
    assert [batch_plan.joins_previous for batch_plan in tight.batch_plans] == [False, True, False]
    assert tight.training_fits
