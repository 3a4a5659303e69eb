"""A model that is too large for one rank generates its text, is calibrated and is evaluated, across several."""

import contextlib
import logging
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode

import linearard_dist as ld
from linearard_dist import actions
from linearard_dist.config.reader import load_recipe
from linearard_dist.evaluation import runner
from linearard_dist.evaluation.models import Machine
from linearard_dist.extend import resolve, sampling
from linearard_dist.extend.calibration.memory import probe_bytes
from linearard_dist.extend.calibration.precision import rounding_kl
from linearard_dist.extend.calibration.probe import Probe
from linearard_dist.extend.request import load_request
from linearard_dist.models.device_map import largest_device_share
from linearard_dist.models.spread import first_device_share, spread_layers
from linearard_dist.parallel.device_groups import DeviceGroup, device_group, node_devices
from linearard_dist.parallel.groups import RankInfo, common_hardware
from linearard_dist.parallel.hardware import GIB, Hardware
from linearard_dist.planning import describe
from linearard_dist.planning.evaluation_memory import TokenBytes
from linearard_dist.planning.job_time import Preparation, phase_seconds
from linearard_dist.planning.planner import make_plan
from linearard_dist.runs.folder import RunFolder
from tests.support import jobs, second_device, tiny

SHAPES = jobs.ROOT / "benchmarks/shapes"
CPU = torch.device("cpu")
H100 = Hardware("cuda", 80, True)


def corpora(run):
    return {path.name: path.read_text() for path in RunFolder(run.path).synthetic.glob("*.jsonl")}


def gate_values(run):
    measured = [gate for gate in run.evaluation["gates"] if gate["value"] is not None]
    return {(gate["name"], gate["corpus"], gate["samples"]): gate["value"] for gate in measured}


def choices(run):
    recipe = RunFolder(run.path).read_recipe()
    return recipe.model_dump(exclude={"output", "parallel", "memory", "data"})


def test_four_ranks_that_are_too_small_have_the_recipe_corpora_and_gates_of_one_process(assets, tmp_path):
    model = assets.model("roomy", intermediate_size=1280, max_position_embeddings=32, initializer_range=0.05)
    gib = 0.99 * (model / "model.safetensors").stat().st_size / GIB

    def extend(name, *overrides):
        small = "eval={short_windows: 4, tail_windows: 2, untrained: false}"
        keys = [small, "optimizer.eps=1e-4", *overrides]
        return ld.extend(model, *keys, to=64, data=[assets.text], tokens=4400, output=tmp_path / name)

    spread = extend("spread", *jobs.layout(3, 1), f"memory.gib={gib}")
    alone = extend("alone")
    log = RunFolder(spread.path).log.read_text()
    for words in ("over the memory of 4 ranks", "Scaling: the one", "Learning rate: ", "by 2 copies of the model"):
        assert words in log
    assert re.search(r"by each copy of the teacher: [1-9]\d*, [1-9]\d*\n", log)

    assert choices(spread) == choices(alone)
    assert corpora(spread) == corpora(alone)
    assert len(corpora(spread)) == 4
    assert gate_values(spread) == pytest.approx(gate_values(alone), rel=1e-4)
    assert {"short_accuracy", "tail_perplexity", "far_context"} <= {name for name, *_ in gate_values(spread)}


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def two_devices(request):
    """Two devices, and a context in which they work. Beside a single GPU, the second is the CPU."""
    if request.param == "simulated":
        return [CPU, second_device.SECOND], second_device.simulated()
    second = torch.device("cuda", 1) if torch.cuda.device_count() > 1 else CPU
    return [torch.device("cuda", 0), second], contextlib.nullcontext()


@pytest.mark.parametrize(
    ("family", "changes", "method"),
    [("llama", {}, "lora"), ("olmo3", {"layer_types": ["sliding_attention", "full_attention"]}, "qkv")],
)
def test_a_model_on_two_devices_generates_and_measures_as_on_one(assets, two_devices, family, changes, method):
    devices, context = two_devices
    folder = assets.model(family, **changes)
    # The window is longer than the native length, so the teacher is grouped, and has all kinds of angles.
    recipe = assets.recipe("run", "stages.0.seq_len=48", "memory.recompute=2", model=folder, tune={"method": method})
    plan = make_plan(recipe, 1, Hardware("cpu", 8, False))
    window = np.arange(3, 51)

    def measure(devices):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        spread_layers(model, devices)
        assert [next(layer.parameters()).device for layer in model.model.layers] == [devices[0], devices[-1]]
        prompt = torch.tensor([[0, 5, 6]], device=model.device)
        text = model.generate(prompt, do_sample=False, min_new_tokens=4, max_new_tokens=4)[0].tolist()
        rounding = rounding_kl(model, [window])
        probe = Probe(model, plan)
        norm = probe.gradient_norm(probe.relation_kl(window, "k") + probe.logit_kl(window))  # OLMo 3's K/K is 0 here
        return [*text, rounding, norm, probe.scaling_kl(window), probe.kl_after_training(1e-2, [window] * 2, [window])]

    with context:
        on_two = measure(devices)
    assert on_two == pytest.approx(measure(devices[:1]), rel=1e-3)


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_the_estimate_of_the_first_devices_share_is_what_it_gets(assets, devices):
    folder = assets.model("gpt_neox", num_hidden_layers=5)
    spec = make_plan(assets.recipe("run", model=folder), 1, H100).spec
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with second_device.simulated():
        spread_layers(model, [CPU, *[second_device.SECOND] * (devices - 1)])
    on_first = sum(weight.numel() for weight in model.parameters() if weight.device == CPU)
    assert first_device_share(spec, devices) == pytest.approx(on_first / spec.parameters, rel=1e-3)


def test_a_teacher_that_its_node_cannot_hold_generates_all_corpora_and_has_the_defaults(assets, tmp_path, caplog):
    keys = {"rope": {"target_length": 128}, "stages": "auto", "auto": {"tokens": 600}, "memory": {"gib": 1e-4}}
    request = assets.request(tmp_path, **keys)
    run = RunFolder(tmp_path)
    draft = resolve.resolve_without_weights(request, run).recipe
    recipe = resolve.resolve(request, run, CPU, Hardware("cpu", 8, False, host_gib=8), 1)
    assert resolve.NOT_CALIBRATED in caplog.text
    assert (recipe.rope, list(recipe.data.corpora)) == (draft.rope, list(draft.data.corpora))
    assert Path(recipe.data.corpora["auto-text"].source[0]).read_text()


def request_70b(output, *overrides):
    keys = {"model": SHAPES / "llama3-70b", "output": output, "rope": {"target_length": "32k"}, "stages": "auto"}
    return load_request(keys, overrides)


@pytest.mark.parametrize(
    ("gpus_per_node", "overrides", "calibrates"),
    [(4, [], True), (2, [], False), (8, ["tune.method=full"], False)],  # in the last, only the weights fit
)
def test_the_dry_run_warns_only_if_a_node_cannot_calibrate(tmp_path, caplog, gpus_per_node, overrides, calibrates):
    caplog.set_level(logging.INFO)
    found = actions.plan(request_70b(tmp_path, *overrides), 8, gpus_per_node, 80)
    assert ("\ncalibrating " in caplog.text) == calibrates
    assert (resolve.NOT_CALIBRATED not in found["warnings"]) == calibrates


def test_a_70b_model_needs_the_gpus_of_its_node_for_its_trials(tmp_path):
    request = request_70b(tmp_path)
    dry_run = resolve.resolve_without_weights(request, RunFolder(tmp_path))
    plan = make_plan(dry_run.recipe, 8, H100._replace(sees_node_devices=False))
    assert not resolve.expected_preparation(request, dry_run, plan).calibrates
    weights_and_adam = (2 * 70.5e9 + 18 * 713e6) / 8
    assert weights_and_adam < probe_bytes(plan, gpus(*range(8))) < 0.6 * plan.budget


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        (H100._replace(nodes=(8,) * 4), Preparation(teacher_copies=8, calibrates=True, reloads=True)),
        (H100._replace(nodes=(4,) * 8), Preparation(teacher_copies=8, calibrates=True)),
        (H100._replace(nodes=(2,) * 16), Preparation(teacher_copies=16)),  # each partly in host memory
        (H100._replace(nodes=(8,) * 4, sees_node_devices=False), Preparation(teacher_copies=1)),
    ],
)
def test_the_dry_run_counts_the_copies_of_a_70b_teacher(tmp_path, hardware, expected):
    request = request_70b(tmp_path)
    dry_run = resolve.resolve_without_weights(request, RunFolder(tmp_path))
    plan = make_plan(dry_run.recipe, 32, hardware)
    assert resolve.expected_preparation(request, dry_run, plan) == expected


def test_copies_of_the_teacher_shorten_the_generating_but_not_the_loading():
    plan = plan_on(node("a", 8))
    alone, shared = (phase_seconds(plan, Preparation(copies))["generating text"] for copies in (1, 8))
    assert alone / 8 < shared < alone / 3


def gpus(*indices):
    return tuple(torch.device("cuda", index) for index in indices)


def node(host, count, sees_all=True):
    ids = [f"{host}-{index}" for index in range(count)]
    return [RankInfo(host, 0, own, ids if sees_all else [own]) for own in ids]


def test_groups_stay_within_a_node_and_use_all_of_its_ranks():
    infos = node("a", 7) + node("b", 2) + node("c", 3)
    groups = [device_group(infos, process, 3) for process in range(len(infos))]
    assert {process: group for process, group in enumerate(groups) if group.devices} == {
        0: DeviceGroup(0, 3, gpus(0, 1, 2, 3)),
        4: DeviceGroup(1, 3, gpus(4, 5, 6)),
        9: DeviceGroup(2, 3, gpus(0, 1, 2)),
    }
    assert groups[1] == groups[7] == DeviceGroup(None, 3, ())
    assert Machine.of_ranks(groups[4].devices, torch.bfloat16, 10.0).max_memory == {4: 10, 5: 10, 6: 10}


def test_a_rank_takes_only_the_gpus_of_the_job_by_its_own_numbers():
    infos = [RankInfo("a", 0, "x", ["idle", "y", "x"]), RankInfo("a", 1, "y", ["y"]), RankInfo("a", 2, "z", ["z"])]
    assert node_devices(infos, 0) == gpus(2, 1)
    assert device_group(infos, 1, 1) == DeviceGroup(1, 3, gpus(0))


def test_a_model_that_fits_one_rank_gets_no_device_map():
    (gpu,) = gpus(3)
    assert Machine.of_ranks([gpu], torch.bfloat16, 10.0) == Machine("cuda", gpu, torch.bfloat16, 10.0)


def plan_on(infos, *overrides, model="llama3-70b"):
    hardware = common_hardware([(info, H100) for info in infos])
    return make_plan(load_recipe(tiny.LORA_8B, [f"model={SHAPES / model}", *overrides]), len(infos), hardware)


def test_the_plan_says_what_it_leaves_out():
    isolated = plan_on(node("a", 8, sees_all=False))
    assert (isolated.evaluation_replicas, isolated.evaluation_fits) == (0, True)
    assert "does not see its node's other GPUs" in " ".join(describe.warnings(isolated))
    small_nodes = plan_on(node("a", 2) + node("b", 2))
    assert (small_nodes.evaluation_replicas, small_nodes.evaluation_fits) == (0, False)
    assert "eval.every measures nothing" in " ".join(describe.warnings(plan_on(node("a", 8), "eval.every=5")))
    assert plan_on(node("a", 8, sees_all=False), model="llama3-8b").evaluation_replicas == 8


def test_the_original_of_a_repair_counts_and_another_teacher_does_not():
    teacher = f"teacher={SHAPES / 'llama3-70b'}"
    stages = "stages=[{seq_len: 4096, steps: 1, lr: 1, loss: {relation: 0, logit: 1}}]"
    taught = plan_on(node("a", 8), teacher, stages, model="llama3-8b")
    repair = plan_on(
        node("a", 8), teacher, stages, "rope={type: keep, factor: 1, native_length: 8192}", model="llama3-8b"
    )
    assert (taught.evaluation_ranks, repair.evaluation_ranks) == (1, 3)


@pytest.mark.parametrize(("devices", "share"), [(["cpu"] * 4, 1), ([0, 1, 1, 2], 0.5), ([0, 1, 2, "meta"], 1)])
def test_the_fullest_device_is_found(devices, share):
    with FakeTensorMode():
        names = [f"cuda:{device}" if isinstance(device, int) else device for device in devices]
        model = torch.nn.ParameterList([torch.empty(8, device=name) for name in names])
        assert largest_device_share(model) == share


def test_spreading_divides_the_weights_and_the_cache_but_not_the_activations(assets, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(assets.model())
    token = TokenBytes.from_config(model.config, 4)
    row = 10 * (token.cache / 4 + token.working)
    budget = model.get_memory_footprint() / 4 + 8.01 * row / runner.BATCH_SHARE
    monkeypatch.setattr(runner, "largest_device_share", lambda _: 0.25)
    assert len(next(runner.Runner(model, budget).batches(range(64), 10))) == 8


def test_a_spread_teacher_generates_in_batches_that_fit_its_share_of_the_cache(assets, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(assets.model("roomy"))
    token = TokenBytes.from_config(model.config, 4).on_device(0.25)
    free_bytes = 8.001 * 5 * (token.branch + token.working) / sampling.MEMORY_SHARE  # 8 rows of 1 + 4 tokens
    batch_sizes = []
    model.register_forward_hook(lambda _model, _args, output: batch_sizes.append(len(output.logits)))
    monkeypatch.setattr(sampling, "largest_device_share", lambda _: 0.25)
    prompts = [sampling.Prompt([0], [row]) for row in range(16)]
    sampling.ModelSampler(model, free_bytes).sample(prompts, sampling.Decoding(4, 4, 1.0, [1], []))
    assert set(batch_sizes) == {8}
