"""What is chosen for a request. No weights are loaded."""

import collections
import dataclasses
import math

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from linearard_dist.config.data import SYNTHETIC_CORPORA
from linearard_dist.config.names import name_corpora
from linearard_dist.errors import InputError
from linearard_dist.extend.auto_recipe import Measurements, apply_rule, tokens_drawn
from linearard_dist.extend.calibration.calibrate import Calibration
from linearard_dist.extend.corpus_stats import CorpusStats
from linearard_dist.extend.describe import unused_keys
from linearard_dist.extend.lengths import with_true_lengths
from linearard_dist.extend.request import load_request
from linearard_dist.extend.resolve import _calibrated_recipe
from linearard_dist.extend.scaling import Scalings
from linearard_dist.extend.teacher_losses import with_losses_for_teacher
from linearard_dist.models import hub
from linearard_dist.models.spec import build_spec
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.planning.planner import make_plan
from linearard_dist.runs.identity import dotted
from tests.support.jobs import ROOT

LLAMA_8B = ROOT / "benchmarks/shapes/llama3-8b"
STATS = collections.defaultdict(CorpusStats, chats=CorpusStats(prompted=(50,)))
MEASURED = Measurements(6e-5, STATS, dict.fromkeys(SYNTHETIC_CORPORA, "builtin:pydoc"))
WRITTEN_STAGES = "stages=[{seq_len: 16, steps: 1, lr: 1}]"


def request_for(model, target, *overrides):
    return load_request({"model": model, "output": "x", "rope": {"target_length": target}, "stages": "auto"}, overrides)


def scaling_for(model, target, *overrides):
    base = hub.read_config(str(model))
    return Scalings(with_true_lengths(request_for(model, target, *overrides), base), base).default()


def resolved(model, target, *overrides, measured=MEASURED):
    request, scaling = request_for(model, target, *overrides), scaling_for(model, target, *overrides)
    spec = build_spec(request, scaling)
    return with_losses_for_teacher(apply_rule(request, scaling, spec, measured), spec)


def test_an_8b_model_gets_lora_a_portable_scaling_and_a_stage_at_the_target():
    corpora = "data.corpora={books: {source: 'builtin:pydoc', weight: 3}, chats: 'builtin:pydoc'}"
    recipe = resolved(LLAMA_8B, "32k", corpora)
    assert (recipe.rope.type, recipe.rope.factor, recipe.rope.temperature) == ("llama3", 5, 1.09)
    assert (recipe.tune.method, recipe.tune.rank, max(stage.lr for stage in recipe.stages)) == ("lora", 256, 6e-5)
    assert 0.99 * 2**22 < recipe.tokens <= 2**22
    assert any(stage.seq_len == 32768 and stage.loss.relation and stage.layers == "final" for stage in recipe.stages)
    for stage in recipe.stages:
        anchor, quiz, _ = stage.mix
        assert (list(quiz.corpora), "auto-quiz" in anchor.corpora) == (["auto-quiz"], False)
        assert list(stage.corpora) == ["books"]  # drills would spoil a chat
        assert anchor.corpora["books"] == 3 * anchor.corpora["chats"]
        assert (anchor.skip, anchor.drills, anchor.loss.lm) == (None, None, 0)
    assert all(corpus.repeat for corpus in recipe.data.corpora.values())
    assert make_plan(recipe, 1, Hardware("cuda", 80, True)).fits


@pytest.mark.parametrize(
    ("is_heavy", "window", "long_logit", "hidden_layers"),
    [(False, None, False, None), (True, None, True, 4), (True, 4096, False, 4)],
)
def test_only_heavy_damage_adds_terms_and_no_windowed_teacher_teaches_far_text(
    tmp_path, is_heavy, window, long_logit, hidden_layers
):
    transformers.MistralConfig(max_position_embeddings=8192, sliding_window=window).save_pretrained(tmp_path)
    recipe = resolved(tmp_path, "32k", measured=dataclasses.replace(MEASURED, is_heavily_damaged=is_heavy))
    short, long = recipe.stages
    assert (bool(short.loss.logit), bool(long.loss.logit)) == (True, long_logit)
    for anchor in (short.mix[0], long.mix[0]):
        assert (len(anchor.hidden_layers) if anchor.loss.hidden else None) == hidden_layers
    assert make_plan(recipe, 1, Hardware("cuda", 80, True)).fits


def test_a_teacher_that_is_stretched_far_gives_no_logit_in_the_long_stage():
    long = resolved(LLAMA_8B, "64k", measured=dataclasses.replace(MEASURED, is_heavily_damaged=True)).stages[1]
    assert (long.loss.logit, bool(long.mix[0].loss.hidden)) == (0, True)


def test_an_unrelated_teacher_of_the_same_shape_gives_no_hidden_states():
    heavy = dataclasses.replace(MEASURED, is_heavily_damaged=True)
    recipe = resolved(LLAMA_8B, "32k", f"teacher={LLAMA_8B}", measured=heavy)
    assert [stage.mix[0].loss.hidden for stage in recipe.stages] == [0, 0]
    assert recipe.stages[1].loss.logit


@pytest.mark.parametrize(("target", "keeps_terms"), [("128k", True), ("256k", False)])
def test_the_terms_for_heavy_damage_never_make_an_accepted_job_too_large(tmp_path, target, keeps_terms):
    transformers.AutoConfig.from_pretrained(LLAMA_8B, max_position_embeddings=65536).save_pretrained(tmp_path)
    arguments = (tmp_path, target, "parallel.teachers=2")
    hardware = Hardware("cuda", 80, True)
    accepted = make_plan(resolved(*arguments), 8, hardware)
    chosen = Calibration(scaling_for(*arguments), is_heavily_damaged=True)
    recipe = _calibrated_recipe(request_for(*arguments), chosen, MEASURED, accepted)
    assert bool(recipe.stages[1].loss.logit) == keeps_terms
    assert make_plan(recipe, 8, hardware).training_fits


def test_the_rules_betas_give_way_to_the_users_even_if_those_are_the_schemas_default():
    assert resolved(LLAMA_8B, "32k").optimizer.betas == (0.8, 0.95)
    assert resolved(LLAMA_8B, "32k", "optimizer.betas=[0.9, 0.999]").optimizer.betas == (0.9, 0.999)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rope.factor", 16),
        ("rope.temperature", 1),  # the schema's default
        ("rope.low_freq_factor", 2),
        ("rope.high_freq_factor", 16),
        ("tune.rank", 128),
        ("tune.rank", 64),  # likewise
        ("tune.alpha", 7),
        ("tune.dropout", 0.1),
        ("optimizer.clip", 1),
        ("seed", 4),
    ],
)
def test_a_key_that_is_set_changes_that_choice_alone(key, value):
    usual = dotted(resolved(LLAMA_8B, "32k").model_dump())
    assert usual[key] != value
    assert dotted(resolved(LLAMA_8B, "32k", f"{key}={value}").model_dump()) == usual | {key: value}


def test_naming_what_the_rule_would_choose_changes_nothing():
    named = ["rope.type=llama3", "rope.factor=5", "tune.method=lora", "auto.lr=6e-5", "auto.tokens=4M"]
    assert resolved(LLAMA_8B, "32k", *named) == resolved(LLAMA_8B, "32k")


def test_the_method_and_the_rate_can_be_set():
    recipe = resolved(LLAMA_8B, "32k", "tune.method=qkv", "auto.lr=3e-5")
    assert (recipe.tune.method, recipe.stages[0].lr) == ("qkv", 3e-5)


def test_a_lora_key_on_a_model_that_gets_no_lora_is_pointed_out(assets):
    model = assets.model("roomy")
    (warning,) = unused_keys(request_for(model, 512, "tune.rank=8"), resolved(model, 512, "tune.rank=8"))
    assert "tune.rank has no effect" in warning
    assert resolved(model, 512, "tune.method=lora").tune.rank == 256


@pytest.mark.parametrize("key", ["rope.type=yarn", "rope.beta_fast=16"])
def test_yarn_gets_the_rules_range_and_in_all_its_temperature(key):
    scaling = scaling_for(LLAMA_8B, "32k", key)
    assert (scaling.type, scaling.factor) == ("yarn", 5)
    assert scaling.temperature * (1 + 0.1 * math.log(5)) == pytest.approx(1.09, abs=1e-3)


@pytest.mark.parametrize(
    "keys",
    [
        ["rope.type=yarn", "rope.attention_factor=1"],
        ["rope.type=longrope", "rope.attention_factor=1.2"],
        ["rope.mscale=1", "rope.mscale_all_dim=1"],
    ],
)
def test_an_attention_factor_that_is_set_is_the_whole_temperature(keys):
    assert scaling_for(LLAMA_8B, "32k", *keys).temperature == 1
    assert scaling_for(LLAMA_8B, "32k", *keys, "rope.temperature=1.1").temperature == 1.1


def test_a_scaling_that_is_written_out_beside_its_stages_takes_the_schemas_defaults():
    scaling = scaling_for(LLAMA_8B, "32k", WRITTEN_STAGES, "rope.type=yarn")
    assert (scaling.type, scaling.factor, scaling.temperature) == ("yarn", 4, 1)
    assert scaling_for(LLAMA_8B, "32k", WRITTEN_STAGES) == scaling_for(LLAMA_8B, "32k")


@given(st.integers(257, 20_000), st.integers(100, 5_000_000))
def test_any_target_and_budget_give_a_recipe_within_the_budget_or_a_refusal(assets, target, tokens):
    try:
        recipe = resolved(assets.model("roomy"), target, f"auto.tokens={tokens}")
    except InputError as error:
        assert "allow more" in str(error)
        assert tokens < target + 1280
        return
    assert tokens - 6 * 128 < recipe.tokens <= tokens
    assert make_plan(recipe, 1, Hardware("cpu", 8, False)).spec.target_length == target


def test_the_scaling_follows_what_the_model_allows(assets):
    assert scaling_for(assets.model("gpt_neox"), 128).temperature == 1  # half of each head is not rotated
    assert scaling_for(assets.model(), 128, "rope.type=linear").factor == 4
    scaled = assets.model(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4})
    assert (scaling_for(scaled, 128).type, scaling_for(scaled, 128).factor) == ("linear", 4)
    with pytest.raises(InputError, match="takes 256 tokens already"):
        scaling_for(assets.model("roomy"), 128)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rope.target_length=1000m"], r"rope\.factor: should be less than"),
        (["rope.target_length="], "give target_length"),
        (["rope.type=yarn", "rope.low_freq_factor=2"], "belongs to type llama3"),
        (["data.corpora.auto-code=src"], "the automatic recipe uses this name"),
        ([WRITTEN_STAGES, "auto.tokens=1M"], "go with `stages: auto`"),
        (["stages=atuo"], "did you mean 'auto'"),
        (["stages=[]"], "at least one stage"),
        (["stages.0.steps=3"], "the stages are automatic"),
    ],
)
def test_a_wrong_request_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        resolved(LLAMA_8B, "32k", *overrides)


def test_a_model_that_states_no_length_is_refused_for_having_no_rope(tmp_path):
    transformers.BloomConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="has no RoPE"):
        scaling_for(tmp_path, "32k")


def test_what_the_cap_takes_from_a_small_corpus_does_not_come_back_through_the_anchor():
    request, scaling = request_for(LLAMA_8B, "32k", "data.corpora.notes=builtin:pydoc"), scaling_for(LLAMA_8B, "32k")
    measured = Measurements(6e-5, {"notes": CorpusStats(200_000)}, {})
    recipe = apply_rule(request, scaling, build_spec(request, scaling), measured)
    assert tokens_drawn(recipe, "notes") == pytest.approx(4 * 200_000, rel=0.02)  # weights have two digits


def test_a_short_run_gives_each_of_many_corpora_a_weight_in_the_anchor():
    names = [f"corpus-{number}" for number in range(40)]
    recipe = resolved(LLAMA_8B, "32k", "auto.tokens=40k", *(f"data.corpora.{name}=builtin:pydoc" for name in names))
    assert all(recipe.stages[0].mix[0].corpora[name] > 0 for name in names)


def test_corpora_are_named_after_their_files_unless_they_have_a_name():
    words = ["a/books.jsonl.gz", "b/books.txt", "books=c", "docs/*.md", "builtin:pydoc", "org/set.v2"]
    assert list(name_corpora(words)) == ["books-2", "books-3", "books", "docs", "pydoc", "set"]
    with pytest.raises(InputError, match="two are named a"):
        name_corpora(["a=x", "a=y"])
