"""The engine on two real ZeRO-3 ranks."""

import os
import weakref

import pytest
import torch

from linearard_dist.parallel.hardware import Hardware
from linearard_dist.planning.planner import make_plan
from tests.support import tiny, warm

CPU = torch.device("cpu")
# Four kinds of micro-batch. The second replica's are empty wherever the batch is 1.
MIXED = [
    {"seq_len": 24, "batch": 2, "steps": 3, "lr": 1e-3, "warmup": 1, "loss": {"relation": 1}, "skip": 0.5,
     "mix": [{"seq_len": 17, "loss": {"logit": 1, "lm": 1}}]},
    {"seq_len": 24, "steps": 2, "lr": 1e-3, "warmup": 1, "loss": {"hidden": 1}, "layers": [0]},
]  # fmt: skip
STEPS_WITH_NO_NEW_KIND = [2, 4]


def join(rank, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_RANK="0", TORCH_EXTENSIONS_DIR=str(folder / "built"))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("engine")


@pytest.fixture(scope="module")
def on_both(folder):
    """Calls a function on both ranks, and returns their results."""
    with warm.context().Pool(1, join, (0, folder)) as first, warm.context().Pool(1, join, (1, folder)) as second:
        yield lambda *call: [work.get(300) for work in [pool.apply_async(*call) for pool in (first, second)]]


def held_share(recipe):
    from linearard_dist.training import engine, student

    plan = make_plan(recipe, 2, Hardware("cpu", 8, False))
    engine.connect(plan)
    model = student.load_weights(plan, CPU)
    return sum(p.numel() + p.ds_tensor.numel() for p in model.parameters()) / plan.spec.parameters


def test_students_load_straight_into_shards_and_compile_nothing(assets, tmp_path, folder, on_both):
    assert on_both(held_share, [assets.recipe(tmp_path)]) == [0.5, 0.5]
    assert not (folder / "built").exists()


def embedding_shapes(recipe):
    from linearard_dist.training import engine, student, zero_internals

    plan = make_plan(recipe, 2, Hardware("cpu", 8, False))
    engine.connect(plan)
    weight = student.load_weights(plan, CPU).get_input_embeddings().weight
    return weight.shape, zero_internals.full_shape(weight)


def test_a_sharded_parameter_is_empty_and_its_full_shape_is_known(assets, tmp_path, on_both):
    expected = ((0,), (len(tiny.tokenizer()), tiny.HEADS["hidden_size"]))
    assert on_both(embedding_shapes, [assets.recipe(tmp_path)]) == [expected, expected]


def updates_around_a_reset(recipe):
    """Minimises gradient * weight, with the gradients 1, -1 and then, after a reset, -1 again."""
    from linearard_dist.training import engine

    plan = make_plan(recipe, 2, Hardware("cpu", 8, False))
    engine.connect(plan)
    layer = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    options = {"zero_config": plan.memory.zero, "settings": recipe.optimizer, "students": 2, "resident": False}
    optimizer = engine.Engine([layer], {"weight": layer.weight}, **options, resume=None)

    def update(gradient):
        before = engine.gather_parameter(layer.weight)
        optimizer.accumulate(lambda: layer(torch.full((4,), gradient)).sum(), kind=None)
        optimizer.step(lr=0.1)
        return (engine.gather_parameter(layer.weight) - before).mean().item()

    updates = [update(1.0), update(-1.0)]
    optimizer.reset_optimizer()
    updates.append(update(-1.0))
    optimizer.close()
    return updates


def test_after_a_reset_adam_takes_a_full_first_step_again(assets, tmp_path, on_both):
    (first, damped, after_reset), _ = on_both(updates_around_a_reset, [assets.recipe(tmp_path)])
    assert (first, after_reset) == pytest.approx((-0.1, 0.1), rel=1e-2)
    assert abs(damped) < 0.01


def with_and_without_traces(recipe):
    from benchmarks.prefetch import train

    plan = make_plan(recipe, 2, Hardware("cpu", 8, False))
    return train(plan, CPU, one_trace=False), train(plan, CPU, one_trace=True)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("llama", ["tune.method=full"]),
        ("qwen3_moe", ["tune={method: lora, rank: 3, dropout: 0.1}", "memory.recompute=all"]),
    ],
    ids=str,
)
def test_mixed_steps_prefetch_every_weight_and_give_the_same_bits(assets, tmp_path, on_both, model, overrides):
    overrides = ["parallel={teachers: 0, sequence: 1}", tiny.small_buckets(tmp_path), *overrides]
    ours, theirs = on_both(with_and_without_traces, [assets.recipe(tmp_path, *overrides, model=model, stages=MIXED)])
    assert ours == theirs
    (gathered, metrics), (gathered_plainly, plain_metrics) = ours
    assert metrics == plain_metrics
    for step in STEPS_WITH_NO_NEW_KIND:
        assert gathered[step]["ahead"] == gathered[step].total() > 0
    assert gathered_plainly[2]["on demand"] > 0.1 * gathered_plainly[2].total()


def targets_alive_after_each_pass(recipe):
    from benchmarks.prefetch import train
    from linearard_dist.training import engine, teacher

    compute_targets = teacher.Teacher.targets
    accumulate = engine.Engine.accumulate
    references = []
    alive = []

    def watched(*arguments):
        targets = compute_targets(*arguments)
        references.extend(map(weakref.ref, targets.values()))
        return targets

    def counted(*arguments, **options):
        accumulate(*arguments, **options)
        alive.append(sum(reference() is not None for reference in references))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(teacher.Teacher, "targets", watched)
        patch.setattr(engine.Engine, "accumulate", counted)
        train(make_plan(recipe, 2, Hardware("cpu", 8, False)), CPU, one_trace=False)
    return len(references), alive


def test_the_backward_pass_frees_the_teachers_targets(assets, tmp_path, on_both):
    stages = [{"seq_len": 24, "batch": 2, "steps": 1, "lr": 1e-3, "loss": {"relation": 1}}]
    recipe = assets.recipe(tmp_path, "parallel={teachers: 0, sequence: 1}", "memory.frozen=resident", stages=stages)
    assert on_both(targets_alive_after_each_pass, [recipe]) == [(3, [0])] * 2


def metrics_and_plan(recipe, flat_elements):
    from benchmarks.prefetch import train
    from linearard_dist.training import flat_parameters

    plan = make_plan(recipe, 2, Hardware("cpu", 8, False))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flat_parameters, "MAX_FLAT_ELEMENTS", flat_elements)
        return train(plan, CPU, one_trace=False)[1], plan.batch_plans[0].recompute


@pytest.mark.parametrize("method", ["qkv", "lora", "full"])
def test_neither_flat_parameters_nor_kept_attention_change_a_step(assets, tmp_path, on_both, method):
    def trained(frozen, short_of_memory, flat_elements=10**9):
        keys = ["parallel={teachers: 0, sequence: 1}", tiny.small_buckets(tmp_path), f"tune.method={method}"]
        keys += [f"memory.frozen={frozen}"]
        stages = [{"seq_len": 32, "batch": 2, "steps": 3, "lr": 1e-3, "loss": {"relation": 1, "logit": 1}}]
        recipe = assets.recipe(tmp_path, *keys, stages=stages)
        needed = make_plan(recipe, 2, Hardware("cpu", 8, False)).batch_plans[0].student_bytes
        recipe = assets.recipe(tmp_path, *keys, f"memory.gib={(needed - short_of_memory) / 2**30}", stages=stages)
        (metrics, how), _ = on_both(metrics_and_plan, [recipe, flat_elements])
        assert how.keep_attention == (short_of_memory > 0)
        return torch.tensor(metrics)

    plain = trained("sharded", -64)
    torch.testing.assert_close(trained("sharded", 64), plain, rtol=1e-5, atol=0)
    torch.testing.assert_close(trained("resident", 64, flat_elements=300), plain, rtol=1e-5, atol=0)


@pytest.mark.parametrize("model", ["llama", "gemma3", "qwen3_moe"])
def test_resident_full_tuning_trains_tied_weights_and_those_that_a_pass_leaves_out(assets, tmp_path, on_both, model):
    first_layer = {"seq_len": 32, "batch": 2, "steps": 3, "lr": 1e-2, "loss": {"hidden": 1}, "layers": [0]}
    whole_model = {"seq_len": 24, "batch": 2, "loss": {"lm": 1}}
    stages = [first_layer | {"mix": [whole_model]}, first_layer, first_layer | whole_model]

    def trained(frozen):
        keys = ["parallel={teachers: 0, sequence: 1}", "tune.method=full", f"memory.frozen={frozen}"]
        recipe = assets.recipe(tmp_path, *keys, model=model, stages=stages)
        (metrics, how), _ = on_both(metrics_and_plan, [recipe, 300])
        assert how.resident == (frozen == "resident")
        return torch.tensor(metrics)

    torch.testing.assert_close(trained("resident"), trained("sharded"), rtol=1e-5, atol=0)
