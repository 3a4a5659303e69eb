import pytest
import torch

from linearard_dist.models import hub
from linearard_dist.models.decoder import Decoder
from linearard_dist.models.positions import PositionMaker
from linearard_dist.models.rope import Grouping
from linearard_dist.models.spec import read_spec
from linearard_dist.parallel.shard import Shard, Tap
from tests.support import dense, tiny

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gpt_neox"]
EVERYTHING = [Tap(kind, layer) for kind in ("q", "k", "v", "hidden") for layer in (0, 1)]
TOKENS = torch.randint(300, (2, 100), generator=torch.Generator().manual_seed(0))


def build(recipe, role="student"):
    spec = read_spec(recipe)
    config = getattr(spec, f"{role}_config")
    model = hub.load_model(recipe.model, config, torch.float32)
    spec.family.prepare(model)
    decoder = Decoder(model, spec, "sdpa")

    def run(tokens, positions, taps=EVERYTHING):
        return decoder(tokens, positions, taps, Shard(tokens.shape[1], spec.heads, spec.kv_heads))

    return run, PositionMaker(spec, model, torch.device("cpu")), dense.load(recipe.model, config), model


@pytest.mark.parametrize(
    ("family", "rope"),
    [(family, "yarn") for family in FAMILIES]
    + [(f, rope) for f in ("llama", "gpt_neox") for rope in tiny.ROPES if rope != "yarn"],
)
def test_taps_are_what_transformers_computes(assets, tmp_path, family, rope):
    recipe = assets.recipe(tmp_path, model=family, rope={"type": rope, "factor": 4, **tiny.ROPES[rope]})
    run, positions, reference, _ = build(recipe)
    qkv, hidden, logits = dense.run(reference, TOKENS)
    for tap, value in run(TOKENS, positions.student(100)).items():
        expected = hidden[tap.layer] if tap.kind == "hidden" else qkv[tap.layer][tap.kind]
        torch.testing.assert_close(value, expected, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(logits, dense.run(dense.load(recipe.model), TOKENS)[2], atol=1e-2), "nothing was scaled"


def test_the_pass_stops_at_the_last_tap(assets, tmp_path):
    run, positions, _, model = build(assets.recipe(tmp_path))
    called = []
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *_, name=name: called.append(name))
    run(TOKENS, positions.student(100), [Tap("v", 1)])
    assert called[-1] == "model.layers.1.self_attn.v_proj"


def test_attention_crosses_a_skip_gap(assets, tmp_path):
    run, positions, reference, _ = build(assets.recipe(tmp_path))
    tokens, gapped, last = (
        TOKENS[:1, :20],
        torch.cat([torch.arange(10), torch.arange(118, 128)])[None],
        Tap("hidden", 1),
    )
    result = run(tokens, positions.skipped(gapped))[last]
    torch.testing.assert_close(result, dense.run(reference, tokens, gapped)[1][1], rtol=1e-4, atol=1e-4)
    changed = tokens.index_fill(1, torch.tensor([3]), 7)
    assert (run(changed, positions.skipped(gapped))[last] - result)[0, 10:].abs().amax(-1).min() > 1e-3


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt_neox"])
def test_the_grouped_teacher_follows_its_formula_and_is_native_within_near(assets, tmp_path, family):
    run, positions, reference, _ = build(assets.recipe(tmp_path, model=family), "teacher")
    result = run(TOKENS, positions.teacher(100, Grouping(near=10, group=6)))[Tap("hidden", 1)]
    torch.testing.assert_close(result, dense.run(reference, TOKENS, grouping=(10, 6))[1][1], rtol=1e-4, atol=1e-4)
    native = dense.run(reference, TOKENS)[1][1]
    torch.testing.assert_close(result[:, :10], native[:, :10], rtol=1e-4, atol=1e-4)
    assert not torch.allclose(result[:, 20:], native[:, 20:], atol=1e-2)


@pytest.mark.parametrize("family", ["mistral", "qwen2"])
def test_a_sliding_window_is_kept_unless_removed(assets, tmp_path, family):
    assert 12 in read_spec(assets.recipe(tmp_path, model=family)).windows
    recipe = assets.recipe(tmp_path, model=family, sliding_window="remove")
    run, positions, reference, _ = build(recipe)
    assert read_spec(recipe).windows == (None, None)
    result = run(TOKENS, positions.student(100))[Tap("hidden", 1)]
    torch.testing.assert_close(result, dense.run(reference, TOKENS)[1][1], rtol=1e-4, atol=1e-4)


def test_angles_at_32767_survive_a_bf16_model(assets, tmp_path):
    recipe = assets.recipe(tmp_path, model="long", rope={"type": "linear", "factor": 4})
    spec = read_spec(recipe)
    model = hub.load_model(recipe.model, spec.student_config, torch.bfloat16).bfloat16()
    cos, sin = PositionMaker(spec, model, torch.device("cpu")).student(32768).angles
    exact = 32767 / 4 * 10000 ** -torch.arange(0, 1, 0.25, dtype=torch.float64)
    torch.testing.assert_close(
        torch.stack([cos, sin])[:, 0, 0, -1].double(), torch.stack([exact.cos(), exact.sin()]), rtol=0, atol=1e-3
    )


def test_dynamic_angles_do_not_depend_on_earlier_calls(assets, tmp_path):
    _, positions, _, _ = build(assets.recipe(tmp_path, rope={"type": "dynamic", "factor": 4}))
    before = positions.skipped(torch.arange(64)[None])
    positions.student(128)
    torch.testing.assert_close(positions.skipped(torch.arange(64)[None]).angles, before.angles, rtol=0, atol=0)
