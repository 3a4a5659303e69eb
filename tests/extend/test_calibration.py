"""Calibration measures the model at hand."""

import logging
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from linearard_dist.data.vocabulary import Vocabulary
from linearard_dist.extend.auto_recipe import two_digits
from linearard_dist.extend.calibration import calibrate, precision
from linearard_dist.extend.calibration.learning_rate import MAX_TRIALS, choose_learning_rate
from linearard_dist.extend.calibration.probe import Probe
from linearard_dist.extend.calibration.relation_weights import choose_relation_weights
from linearard_dist.extend.calibration.scaling import choose_scaling
from linearard_dist.extend.request import load_request
from linearard_dist.extend.resolve import resolve, resolve_without_weights
from linearard_dist.extend.scaling import Scalings
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.planning.planner import make_plan
from linearard_dist.runs.folder import RunFolder
from tests.support.jobs import ROOT

CPU = Hardware("cpu", 8, False)
WINDOWS = list(np.random.default_rng(0).integers(3, 300, (4, 128)))
TABLE = object()
LLAMA_8B = ROOT / "benchmarks/shapes/llama3-8b"


@pytest.mark.parametrize("best", [1 / 8, 1, 4])
def test_the_search_finds_from_either_side_where_two_fifths_of_the_gain_are_lost(best):
    tried = []

    def trial(rate):
        tried.append(rate)
        return math.nan if rate > 4 * best else 1 + abs(math.log2(rate / best))

    assert choose_learning_rate(trial, 1, 4.75)[0] == two_digits(best * 2**1.5)
    assert len(set(tried)) == len(tried) <= MAX_TRIALS


def test_a_model_with_nothing_to_gain_gets_the_highest_rate_that_does_little_harm():
    assert choose_learning_rate(lambda rate: 0.004 + 0.01 * rate**2, 1, 0.004)[0] == pytest.approx(0.3, abs=0.03)


def test_the_lowest_rate_is_taken_if_all_diverge():
    assert choose_learning_rate(lambda _: math.nan, 64, 1)[0] == 1


class Damaged:
    """A probe on a model whose short KL grows with the factor, and that needs some spare range for far facts."""

    def __init__(self, kl_per_factor):
        self.kl_per_factor = kl_per_factor

    def use_scaling(self, scaling):
        self.factor = scaling.factor

    def scaling_kl(self, _):
        return self.kl_per_factor * self.factor

    def answer_loss(self, _):
        return 3 if self.factor == 4 else 2


class PrefersWideRamp(Damaged):
    """Its look-ups are better under the widest cut-offs, which cost half as much KL again."""

    def use_scaling(self, scaling):
        self.factor = scaling.factor
        self.is_wide = (scaling.high_freq_factor or 0) > 32

    def scaling_kl(self, window):
        return super().scaling_kl(window) * (1.5 if self.is_wide else 1)

    def answer_loss(self, sample):
        if sample is TABLE:
            return 0.6 if self.is_wide else 0.9
        return super().answer_loss(sample)


def chosen_for(probe):
    request = load_request({"model": LLAMA_8B, "output": "x", "rope": {"target_length": "32k"}, "stages": "auto"})
    scalings = Scalings(request, transformers.AutoConfig.from_pretrained(request.model))
    text = SimpleNamespace(windows=WINDOWS, tables=[TABLE], long_window=lambda _: np.concatenate(WINDOWS))
    return choose_scaling(probe, scalings, text, Vocabulary(), 32768)


@pytest.mark.parametrize(("kl_per_factor", "factor"), [(0.01, 8), (0.018, 6), (0.1, 5), (2, 4)])
def test_the_factor_is_the_largest_that_short_text_affords_or_else_the_best(kl_per_factor, factor):
    scaling = chosen_for(Damaged(kl_per_factor)).scaling
    assert (scaling.factor, scaling.high_freq_factor) == (factor, 32)


@pytest.mark.parametrize(("kl_per_factor", "expected"), [(0.009, (8, 128)), (0.018, (6, 128)), (0.1, (5, 32))])
def test_the_ramp_is_widened_where_look_ups_gain_more_than_short_text_loses(kl_per_factor, expected):
    scaling, short_kl, _ = chosen_for(PrefersWideRamp(kl_per_factor))
    assert (scaling.factor, scaling.high_freq_factor) == expected
    assert short_kl == pytest.approx(kl_per_factor * scaling.factor)


def with_large_queries(assets, scale):
    model = transformers.AutoModelForCausalLM.from_pretrained(assets.model("roomy"))
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= scale
    return model


def test_rounding_is_found_to_harm_a_model_with_large_queries():
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=4, num_attention_heads=2, initializer_range=0.3
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    usual = precision.rounding_kl(model, WINDOWS[:1])
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= 256
    assert usual < precision.MAX_ROUNDING_KL < precision.rounding_kl(model, WINDOWS[:1])
    assert model.dtype == torch.bfloat16


def request_for(assets, folder, **keys):
    return assets.request(folder, model="roomy", **{"rope": {"target_length": 1024}, "stages": "auto"} | keys)


def probe_of(assets, folder, model):
    recipe = resolve_without_weights(request_for(assets, folder), RunFolder(folder)).recipe
    return Probe(model, make_plan(recipe, 1, CPU))


def test_a_relation_that_would_drown_the_anchor_is_turned_down(assets, tmp_path):
    usual, _ = choose_relation_weights(probe_of(assets, tmp_path, with_large_queries(assets, 1)), WINDOWS)
    model = with_large_queries(assets, 1)
    model.model.layers[-1].self_attn.q_proj.weight.data *= 300
    model.model.layers[-1].self_attn.k_proj.weight.data /= 300
    large, evidence = choose_relation_weights(probe_of(assets, tmp_path, model), WINDOWS)
    assert large.q == 0 < usual.q
    assert large.v == pytest.approx(usual.v, rel=0.9)
    assert "Q/Q 0 (gradient norm" in evidence


def test_a_trial_lowers_the_kl_and_leaves_the_weights_as_they_were(assets, tmp_path):
    probe = probe_of(assets, tmp_path, with_large_queries(assets, 1))
    before = probe.mean_logit_kl(WINDOWS)
    assert probe.kl_after_training(3e-4, WINDOWS * 3, WINDOWS) < before == probe.mean_logit_kl(WINDOWS)


@pytest.mark.parametrize(("dtype", "max_kl"), [("fp32", 0), ("bf16", math.inf)])
def test_each_choice_is_stored_and_printed_and_the_users_keys_stay(
    assets, tmp_path, monkeypatch, caplog, dtype, max_kl
):
    monkeypatch.setattr(calibrate, "MAX_SHORT_KL", max_kl)
    monkeypatch.setattr(calibrate, "MIN_SEQUENCES_FOR_SEARCH", 0)
    caplog.set_level(logging.INFO)
    keys = {"rope": {"target_length": 1024, "factor": 6}, "auto": {"tokens": "20k"}, "precision": dtype}
    request = request_for(assets, tmp_path, **keys)
    recipe = resolve(request, RunFolder(tmp_path), torch.device("cpu"), CPU, 1)
    (starred,) = [line for line in caplog.text.splitlines() if line.lstrip().startswith("*")]
    assert f"{recipe.rope.type} ×6" in starred
    assert f"temperature {recipe.rope.temperature:.3g}" in starred
    assert f"Learning rate: {recipe.stages[0].lr:g}." in caplog.text
    assert f"Q/Q {recipe.stages[1].mix[0].relation_weights.q:g} " in caplog.text
    assert ("Damage: heavy" in caplog.text) == bool(recipe.stages[1].loss.logit) == (max_kl == 0)
