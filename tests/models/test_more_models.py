"""Multimodal models, adapters, `longrope` bases, the export's dtype, and offline nodes."""

import json
import shutil

import huggingface_hub
import peft
import pytest
import torch
import transformers

import linearard_dist as ld
from linearard_dist.errors import InputError
from linearard_dist.models import hub, multimodal
from linearard_dist.models.spec import read_spec
from linearard_dist.runs import auxiliary_files
from linearard_dist.runs.folder import RunFolder
from tests.support import jobs, tiny

IDS = torch.arange(3, 103)[None]
VISION = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16,
    "patch_size": 4,
}  # fmt: skip


def logits(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32)(input_ids=IDS).logits


@pytest.mark.parametrize(("kind", "decoder"), [("gemma3", "gemma3"), ("mistral3", "mistral")])
def test_a_multimodal_models_decoder_trains_as_it_would_alone_and_the_rest_is_untouched(
    assets, tmp_path, kind, decoder
):
    alone = transformers.AutoModelForCausalLM.from_pretrained(assets.model(decoder))
    vision = VISION | ({"model_type": "pixtral"} if kind == "mistral3" else {})
    keys = {"vision_config": vision, "tie_word_embeddings": alone.config.tie_word_embeddings}
    config = transformers.AutoConfig.for_model(kind, text_config=alone.config.to_dict(), **keys)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(alone.model.state_dict())
    whole.lm_head.load_state_dict(alone.lm_head.state_dict())
    base = tmp_path / "base"
    whole.save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    (base / "preprocessor_config.json").write_text("{}")

    sharded = [*jobs.layout(0, 2), "memory.frozen=sharded", "rope.temperature=1.1"]
    run = jobs.train(assets.recipe(tmp_path / "whole", *sharded, model=base))
    reference = jobs.train(assets.recipe(tmp_path / "alone", "rope.temperature=1.1", model=decoder))
    exported = logits(run.model, transformers.AutoModelForImageTextToText)
    torch.testing.assert_close(exported, logits(reference.model), atol=1e-3, rtol=0)
    reloaded = hub.load_model(str(run.model), hub.read_config(str(run.model)), torch.float32)  # as it is evaluated
    torch.testing.assert_close(reloaded(IDS).logits, exported, atol=1e-5, rtol=0)

    before, after = hub.stored_tensors(str(base)), hub.stored_tensors(str(run.model))
    rest = [name for name in before if not multimodal.decoder_name(name)]
    assert before.keys() == after.keys()
    assert rest
    assert all(torch.equal(before[name], after[name]) for name in rest)
    assert (run.model / "preprocessor_config.json").exists()


def test_an_adapter_is_merged_on_the_way_in(assets, tmp_path, monkeypatch):
    monkeypatch.setenv("LINEARARD_CACHE", str(tmp_path / "cache"))
    base = transformers.AutoModelForCausalLM.from_pretrained(assets.model())
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    tiny.tokenizer().save_pretrained(tmp_path / "merged")

    run, reference = (
        jobs.train(assets.recipe(tmp_path / f"run-{name}", model=tmp_path / name)) for name in ("adapter", "merged")
    )
    torch.testing.assert_close(logits(run.model), logits(reference.model))
    assert hub.load_tokenizer(str(run.model)).get_vocab() == tiny.tokenizer().get_vocab()

    stacked = jobs.train(assets.recipe(tmp_path / "run-lora", model=tmp_path / "adapter", tune={"method": "lora"}))
    with pytest.raises(ld.InputError, match="the base is itself an adapter"):
        ld.export(stacked.path, adapter=True)


def test_a_longrope_base_is_scaled_further_with_the_rules_temperature_in_all(assets, tmp_path):
    scaling = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 4.0]}
    base = assets.model("phi3", max_position_embeddings=128, rope_parameters=scaling)
    run = RunFolder(ld.extend(base, "eval.enabled=false", to="2x", tokens="2k", output=tmp_path).path)
    recipe = run.read_recipe()
    assert recipe.rope.short_factor == recipe.rope.long_factor
    assert (recipe.rope.long_factor[0] < 2.5, recipe.rope.long_factor[-1]) == (True, 4 * 2.5)
    assert "×10 in all" in read_spec(recipe).describe_scaling(recipe.rope)

    def attention_factor(folder):
        return transformers.AutoModelForCausalLM.from_pretrained(folder).model.rotary_emb.attention_scaling

    total = attention_factor(run.model) * recipe.rope.temperature / attention_factor(base)
    assert total == pytest.approx(1.05, abs=1e-3)


def test_an_export_has_the_bases_dtype_unless_another_is_asked_for(assets, tmp_path):
    base = shutil.copytree(assets.model(), tmp_path / "base")
    transformers.AutoModelForCausalLM.from_pretrained(assets.model(), dtype=torch.float16).save_pretrained(base)
    run = jobs.train(assets.recipe(tmp_path / "run", model=base))
    assert hub.stored_dtype(str(run.model)) == hub.read_config(str(run.model)).dtype == torch.float16
    assert hub.stored_dtype(str(ld.export(run.path, dtype="float32"))) == torch.float32
    with pytest.raises(InputError, match="did you mean 'bfloat16'"):
        ld.export(run.path, dtype="bflot16")


def test_an_offline_node_needs_only_the_files_that_it_uses_and_names_a_missing_one(assets, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    commit = "c" * 40
    for name, absent in (("fine", "original/tokenizer.model"), ("unlicensed", "LICENSE.txt")):
        repository = tmp_path / f"models--org--{name}"
        snapshot = shutil.copytree(assets.model(), repository / "snapshots" / commit)
        files = {file: {"size": 1, "blob_id": "0"} for file in [absent, *(path.name for path in snapshot.iterdir())]}
        listing = json.dumps({"format_version": 1, "files": files})
        for path, text in ((repository / "refs/main", commit), (repository / f"trees/{commit}.json", listing)):
            path.parent.mkdir()
            path.write_text(text)
    auxiliary_files.fetch("org/fine")
    assert hub.load_tokenizer("org/fine")
    with pytest.raises(InputError, match=r"LICENSE\.txt.*hf download org/unlicensed"):
        auxiliary_files.fetch("org/unlicensed")


def test_an_offline_node_asks_for_no_list_of_files(assets, tmp_path, monkeypatch):
    """`from_pretrained` caches none, and huggingface_hub 1 raises where it may not fetch one."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", lambda *_, **__: pytest.fail("it asked the Hub"))
    commit = "d" * 40
    shutil.copytree(assets.model(), tmp_path / "models--org--unlisted/snapshots" / commit)
    assert hub.load_tokenizer(f"org/unlisted@{commit}")
