"""Each family, trained for real: on one process, and with a teacher rank and a sequence group under ZeRO-3."""

import itertools

import pytest
import torch
import transformers

from linearard_dist.runs import checkpoints
from tests.support import crew, jobs, student, tiny

STAGES = [
    {"seq_len": 45, "batch": 1, "steps": 2, "lr": 1e-3, "warmup": 1, "loss": tiny.ALL_TERMS, "layers": "all",
     "mix": [{"seq_len": 17, "loss": {"relation": 1}, "skip": 1}]},
]  # fmt: skip
TUNES = [{"method": "qkv"}, {"method": "lora", "rank": 3}, {"method": "full"}]


@pytest.fixture(scope="module")
def train():
    with crew.of(3) as train:
        yield train


@pytest.mark.parametrize(("family", "tune"), list(zip(tiny.FAMILIES, itertools.cycle(TUNES))), ids=str)
def test_a_family_trains_alike_on_any_layout_and_exports_its_student(assets, tmp_path, train, family, tune):
    rope = tiny.rope_for(family) | {"temperature": 1 if family == "gpt_neox" else 1.2}
    changes = {"model": family, "tune": tune, "rope": rope, "stages": STAGES}
    one = train(assets.recipe(tmp_path / "one", **changes))
    many = train(assets.recipe(tmp_path / "many", *jobs.layout(1, 2, 2), "memory.recompute=1", **changes))
    jobs.assert_agree(many, one)
    exported = transformers.AutoModelForCausalLM.from_pretrained(many.model, attn_implementation="eager")
    expected = student.logits(many.read_recipe(), checkpoints.latest(many))
    torch.testing.assert_close(exported(student.TOKENS).logits, expected, rtol=1e-4, atol=1e-4)
