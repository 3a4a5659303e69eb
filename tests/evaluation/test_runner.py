"""The evaluator's short cuts give what plain transformers gives."""

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from linearard_dist.evaluation import runner as module
from linearard_dist.evaluation.runner import open_runner
from linearard_dist.ops import vocabulary
from tests.support import tiny

FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 12},
    "gemma2": {"sliding_window": 12, "final_logit_softcapping": 0.5, "attn_logit_softcapping": None},
    "qwen3": {},
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
    "granite": {"logits_scaling": 4.0},
}
TOKENS = np.random.default_rng(0).integers(2, 300, 512).tolist()


def build(kind, device="cpu", vocab_size=301):
    config = transformers.AutoConfig.for_model(kind, **tiny.SHAPE | tiny.HEADS | FAMILIES[kind], vocab_size=vocab_size)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(module, "CHUNK_TOKENS", 16)
    monkeypatch.setattr(module, "PACK_TOKENS", 40)
    monkeypatch.setattr(module, "CUDNN_TOKENS", 32)
    monkeypatch.setattr(vocabulary, "TILE_ELEMENTS", {"cpu": 1, "cuda": 1})


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.mark.parametrize("kind", FAMILIES)
def test_rows_after_a_shared_prefix_read_as_whole_sequences_do(kind, device):
    model, prefix = build(kind, device), TOKENS[:50]
    rows, starts = [TOKENS[60:80], TOKENS[90:95], TOKENS[100:111]], [3, 1, 10]
    with open_runner(model, 1e9) as runner:
        cache = runner.prefill(prefix)
        ways = [
            runner.score_after(cache, rows, starts),
            [runner.score_after(cache, [row], [start])[0] for row, start in zip(rows, starts, strict=True)],
            runner.score([prefix + row for row in rows], [50 + start for start in starts]),
        ]
    for row, start, *readings in zip(rows, starts, *ways, strict=True):
        logits = model(torch.tensor([prefix + row], device=device)).logits[0, 49 + start : -1].cpu()
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(row[start:]), reduction="none")
        for reading in readings:
            torch.testing.assert_close(reading.losses, expected)
            assert torch.equal(reading.choices, logits.argmax(-1))


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_prompts_of_unequal_length_get_their_own_greedy_replies(kind, device):
    model, prompts = build(kind, device), [TOKENS[:40], TOKENS[50:57]]
    model.generation_config.repetition_penalty = 5.0
    expected = [list(prompt) for prompt in prompts]
    for tokens in expected * 6:
        tokens.append(model(torch.tensor([tokens], device=device)).logits[0, -1].argmax().item())
    first, second = (tokens[-6:] for tokens in expected)
    with open_runner(model, 1e9) as runner:
        assert runner.generate(prompts, 6) == [first, second]
        assert runner.generate(prompts, 6, [first[2]]) == [first[:3], second]


@pytest.mark.parametrize("kind", FAMILIES)
def test_questions_of_unequal_length_after_a_prefix_get_their_own_greedy_replies(kind, device):
    prefix, questions = TOKENS[:50], [TOKENS[60:69], TOKENS[90:92], TOKENS[100:105]]
    with open_runner(build(kind, device), 1e9) as runner:
        expected = [runner.generate([prefix + question], 6)[0] for question in questions]
        cache, stop = runner.prefill(prefix), expected[1][2]
        assert runner.generate_after(cache, questions, 6, []) == expected
        assert runner.generate_after(cache, questions, 6, [stop])[1] == expected[1][: expected[1].index(stop) + 1]


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        output = operation(*args, **kwargs or {})
        self.elements = max(self.elements, output.numel() if isinstance(output, torch.Tensor) else 0)
        return output


@pytest.mark.parametrize("kind", ["llama", "mistral", "granite"])
def test_no_tensor_has_the_size_of_all_logits_or_of_a_square_mask(kind):
    with open_runner(build(kind, vocab_size=512), 1e9) as runner, Largest() as largest:
        runner.score([TOKENS], [1])
        runner.score_after(runner.prefill(TOKENS), [TOKENS[:8]] * 8, [1] * 8)
        runner.generate([TOKENS], 2)
    assert 0 < largest.elements < 512 * 512 / 4


def test_batches_shrink_with_the_budget():
    model = build("llama")
    sizes = []
    for spare in (0, 2e7, 1e12):
        with open_runner(model, model.get_memory_footprint() + spare) as runner:
            sizes.append(len(next(runner.batches(range(100), 8, after=1000))))
    assert 1 == sizes[0] < sizes[1] < sizes[2] == module.MAX_BATCH
