"""The faster linear layers, against peft's and PyTorch's own."""

import copy

import pytest
import torch
import transformers

from linearard_dist.config.schema import Tune
from linearard_dist.kernels import fp8
from linearard_dist.models import projections, tuning
from tests.support import dense

QKV = ("q_proj", "k_proj", "v_proj")


def llama(tune, width=32):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=width, intermediate_size=2 * width, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config).eval()
    tuning.unfreeze(model, QKV, tune)
    if tune.method == "lora":
        tuning.add_lora(model, QKV, tune)
        for weight in tuning.trainable(model).values():
            torch.nn.init.normal_(weight, std=width**-0.5)
    return model


def logits_and_gradient(model, tokens):
    torch.manual_seed(1)  # for dropout
    output = model(tokens, labels=tokens)
    gradients = torch.autograd.grad(output.loss, list(tuning.trainable(model).values()))
    return output.logits, torch.cat([gradient.flatten() for gradient in gradients])


def test_fused_lora_is_pefts():
    model = llama(Tune(method="lora", rank=4, alpha=6, dropout=0.25))
    fused = copy.deepcopy(model)
    projections.fuse_lora(fused)
    assert type(fused.model.layers[0].self_attn.q_proj) is not type(model.model.layers[0].self_attn.q_proj)
    assert fused.state_dict().keys() == model.state_dict().keys()
    tokens = torch.randint(64, (2, 9))
    torch.testing.assert_close(logits_and_gradient(fused, tokens), logits_and_gradient(model, tokens))
    with torch.autocast("cpu", torch.bfloat16):
        assert dense.relative_error(logits_and_gradient(fused, tokens)[0], logits_and_gradient(model, tokens)[0]) < 0.02


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("qkv", {"o_proj", "gate_proj", "up_proj", "down_proj"}),
        ("lora", {"base_layer", "o_proj", "gate_proj", "up_proj", "down_proj"}),
        ("full", set()),
    ],
)
def test_only_frozen_projections_take_fp8(method, expected, monkeypatch):
    monkeypatch.setattr(projections, "FP8_MIN_FEATURES", 16)
    model = llama(Tune(method=method, rank=16))
    projections.use_fp8_gradients(model)
    converted = [name for name, module in model.named_modules() if isinstance(module, projections.Fp8GradientLinear)]
    assert {name.rpartition(".")[2] for name in converted} == expected


def test_each_row_and_column_is_rounded_at_its_own_scale(kernel_device):
    torch.manual_seed(0)
    sizes = 10.0 ** torch.linspace(-12, 3, 7)[:, None]
    x = (torch.randint(-14, 15, (7, fp8.ROW_BLOCK + 48)) * sizes).to(kernel_device)  # FP8 holds 1 to 14 exactly
    x[3] = 0
    values, scales = fp8.quantize_rows(x)
    torch.testing.assert_close(values.float() * scales, x, atol=0, rtol=1e-6)

    x = x[:, : fp8.TILE + 16].T.contiguous()
    scales = fp8.column_scales(x)
    values = fp8.quantize_columns(x, scales)
    assert values.T.is_contiguous()
    torch.testing.assert_close(values.float() * scales, x, atol=0, rtol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["qkv", "lora"])
def test_fp8_moves_the_gradient_a_little_and_the_output_not_at_all(method, monkeypatch):
    monkeypatch.setattr(projections, "FP8_MIN_FEATURES", 256)
    model = llama(Tune(method=method, rank=16), width=256).to("cuda", torch.bfloat16)
    projections.fuse_lora(model)
    tokens = torch.randint(64, (3, 701), device="cuda")
    expected_logits, expected_gradient = logits_and_gradient(model, tokens)
    projections.use_fp8_gradients(model)
    logits, gradient = logits_and_gradient(model, tokens)
    assert torch.equal(logits, expected_logits)
    assert 0.005 < dense.relative_error(gradient.cpu(), expected_gradient.cpu().double()) < 0.1
