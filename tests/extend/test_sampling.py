"""A continuation follows the model's distribution, and depends on its own prompt and seed alone."""

import pytest
import torch
import transformers

from linearard_dist.extend import loading, sampling
from linearard_dist.extend.sampling import Decoding, ModelSampler, Prompt
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.planning.planner import make_plan


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def model(assets, request):
    return transformers.AutoModelForCausalLM.from_pretrained(assets.model()).to(request.param)


def test_the_batch_does_not_change_a_continuation(model):
    prompts = [Prompt([0, *range(40, 40 + row % 4)], [7, row]) for row in range(24)]
    decoding = Decoding(min_tokens=3, max_tokens=10, temperature=1.0, stop_ids=list(range(240, 300)), suppressed_ids=[])
    together = ModelSampler(model, 2**30).sample(prompts, decoding)
    assert ModelSampler(model, 0).sample(prompts, decoding) == together  # one row at a time
    assert ModelSampler(model, 2**30).sample(prompts[:4:-1], decoding) == together[:4:-1]

    assert len(set(map(tuple, together))) == len(prompts)
    assert {3, 10} <= set(map(len, together)) <= set(range(3, 11))
    assert not any(token in decoding.stop_ids for row in together for token in row)


def test_a_rank_that_only_generates_samples_as_rank_0_does(assets, tmp_path):
    plan = make_plan(assets.recipe(tmp_path), 1, Hardware("cpu", 8, False))
    devices = [torch.device("cpu")]
    prompts = [Prompt([0], [row]) for row in range(4)]
    decoding = Decoding(min_tokens=6, max_tokens=6, temperature=1.0, stop_ids=[1], suppressed_ids=[])
    expected = loading.Models(plan, devices).teacher_sampler().sample(prompts, decoding)
    assert loading.load_sampler(plan, devices).sample(prompts, decoding) == expected


def test_tokens_follow_the_distribution_that_transformers_samples_from(model, monkeypatch):
    rows = 4000
    # The best two are a stop token and a suppressed one. Thirty tie for the last places of the top 50.
    logits = torch.full((model.config.vocab_size,), -0.1, device=model.device)
    logits[100:130] = 0
    logits[200:240] = torch.linspace(0.1, 2.5, 40)
    logits[[1, 2]] = 5
    model.lm_head.register_forward_hook(lambda _module, _input, output: logits.expand_as(output))
    monkeypatch.setitem(sampling.MAX_BATCH, model.device.type, rows)
    prompts = [Prompt([0], [row]) for row in range(rows)]
    decoding = Decoding(min_tokens=2, max_tokens=2, temperature=0.7, stop_ids=[1], suppressed_ids=[2])
    first, second = torch.tensor(ModelSampler(model, 2**40).sample(prompts, decoding)).T

    settings = {"temperature": 0.7, "top_k": 50, "min_new_tokens": 1, "suppress_tokens": [2], "eos_token_id": 1}
    start = torch.tensor([[0]], device=model.device)
    reference = model.generate(
        start, do_sample=True, max_new_tokens=1, output_scores=True, return_dict_in_generate=True, **settings
    )
    probabilities = reference.scores[0][0].softmax(0).cpu()
    counts = torch.bincount(torch.cat([first, second]), minlength=len(logits))
    possible = probabilities > 0
    assert possible.sum() == 70
    assert torch.equal(counts > 0, possible)
    expected = 2 * rows * probabilities[possible]
    chi_square = ((counts[possible] - expected).square() / expected).sum()
    assert chi_square < 111  # the 99.9th percentile for 69 degrees of freedom
    repeats = (first == second).float().mean().item()
    assert repeats == pytest.approx(probabilities.square().sum().item(), abs=0.01)  # as if the steps are independent
