"""A model that is too large for one rank generates its text, and is evaluated, across several."""

import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode

import linearard_dist as ld
from linearard_dist.config.reader import load_recipe
from linearard_dist.evaluation import runner
from linearard_dist.evaluation.models import Machine
from linearard_dist.models.device_map import largest_device_share
from linearard_dist.parallel.device_groups import DeviceGroup, device_group, node_devices
from linearard_dist.parallel.groups import RankInfo, common_hardware
from linearard_dist.parallel.hardware import GIB, Hardware
from linearard_dist.planning import describe
from linearard_dist.planning.evaluation_memory import TokenBytes
from linearard_dist.planning.planner import make_plan
from linearard_dist.runs.folder import RunFolder
from tests.support import jobs, tiny

SHAPES = jobs.ROOT / "benchmarks/shapes"
H100 = Hardware("cuda", 80, True)


def corpora(run):
    return {path.name: path.read_text() for path in RunFolder(run.path).synthetic.glob("*.jsonl")}


def gate_values(run):
    measured = [gate for gate in run.evaluation["gates"] if gate["value"] is not None]
    return {(gate["name"], gate["corpus"], gate["samples"]): gate["value"] for gate in measured}


def test_four_ranks_that_are_too_small_have_the_corpora_and_gates_of_one_process(assets, tmp_path):
    model = assets.model("roomy", intermediate_size=2560, max_position_embeddings=64, initializer_range=0.05)
    gib = 0.99 * (model / "model.safetensors").stat().st_size / GIB

    def extend(name, *overrides):
        small = "eval={short_windows: 4, tail_windows: 2, untrained: false}"
        keys = [small, "auto.calibrate=false", "optimizer.eps=1e-4", *overrides]
        return ld.extend(model, *keys, to=128, data=[assets.text], tokens=600, output=tmp_path / name)

    spread = extend("spread", *jobs.layout(3, 1), f"memory.gib={gib}")
    alone = extend("alone", f"memory.gib={4 * gib}")  # the text depends on the size of the batches that generate it
    assert "in the job, by 2 copies of the model" in RunFolder(spread.path).log.read_text()

    assert corpora(spread) == corpora(alone)
    assert len(corpora(spread)) == 4
    assert gate_values(spread) == pytest.approx(gate_values(alone), rel=1e-4)
    assert {"short_accuracy", "tail_perplexity", "far_context"} <= {name for name, *_ in gate_values(spread)}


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
