"""`extend` never stops over text of its own."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from linearard_dist.extend.resolve import resolve
from linearard_dist.extend.sampling import ModelSampler
from linearard_dist.extend.synthetic import SyntheticGenerator
from linearard_dist.parallel.hardware import Hardware
from linearard_dist.runs import token_preparation
from linearard_dist.runs.folder import RunFolder
from tests.data.helpers import CHATML, chat_tokenizer
from tests.support import tiny


def favouring(assets, tokenizer, token):
    """A teacher that all but always predicts `token`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(assets.model("roomy"))
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    bonus = 30 * (torch.arange(len(tokenizer)) == tokenizer.convert_tokens_to_ids(token))
    model.lm_head.register_forward_hook(lambda _module, _input, logits: logits + bonus)
    return model


def generator_of(model, tokenizer):
    return SyntheticGenerator(ModelSampler(model, 2**30).sample, tokenizer, 128, 0)


@pytest.mark.parametrize("token", ["</s>", "<|im_start|>", "<|im_end|>"])
@pytest.mark.parametrize(("template", "corpus"), [(None, "auto-text"), (None, "auto-quiz"), (CHATML, "auto-chat")])
def test_a_teacher_that_ends_at_once_or_writes_only_special_tokens_still_generates(assets, token, template, corpus):
    tokenizer = chat_tokenizer(template)
    rows = generator_of(favouring(assets, tokenizer, token), tokenizer).generate(corpus, 512)
    assert len(rows) >= 8
    assert all(len(json.dumps(row)) > 40 for row in rows)


def test_the_text_and_the_quizzes_get_their_passages_from_one_batch(assets):
    tokenizer = chat_tokenizer(None)
    model = favouring(assets, tokenizer, "</s>")
    batch_sizes = set()
    model.lm_head.register_forward_hook(lambda _module, _input, logits: batch_sizes.add(len(logits)))
    corpora = generator_of(model, tokenizer).generate_all({"auto-text": 512, "auto-quiz": 1536})
    assert batch_sizes == {12}
    assert {name: len(rows) for name, rows in corpora.items()} == {"auto-text": 8, "auto-quiz": 24}


def test_no_two_texts_share_their_random_numbers():
    seeds = []

    def sample(prompts, _decoding):
        seeds.extend(prompt.seed for prompt in prompts)
        return [[50]] * len(prompts)

    for seed in (0, 1):
        SyntheticGenerator(sample, chat_tokenizer(CHATML), 128, seed).generate_all({"auto-text": 1, "auto-chat": 1})
    assert len({np.random.default_rng(seed).random() for seed in seeds}) == len(seeds) > 64


def resolved(assets, folder, **keys):
    request = assets.request(folder, model="roomy", rope={"target_length": 512}, stages="auto", **keys)
    return resolve(request, RunFolder(folder), torch.device("cpu"), Hardware("cpu", 8, False, host_gib=8), 1)


def test_the_text_fits_the_short_samples_so_that_questions_meet_their_passages(assets, tmp_path, monkeypatch):
    monkeypatch.setattr(SyntheticGenerator, "generate", lambda generator, *_: [{"text": str(generator._length)}])
    recipe = resolved(assets, tmp_path)
    written = json.loads(Path(recipe.data.corpora["auto-quiz"].source[0]).read_text())
    assert {stage.mix[1].seq_len for stage in recipe.stages} == {int(written["text"])}


def test_a_corpus_that_stays_empty_is_left_out_and_a_tiny_one_needs_no_held_out_text(
    assets, tmp_path, monkeypatch, caplog
):
    rows = {"auto-text": [{"text": "Hi."}], "auto-quiz": [], "auto-chat": [], "auto-records": []}
    monkeypatch.setattr(SyntheticGenerator, "generate", lambda _, corpus, tokens: rows[corpus])
    monkeypatch.setattr("linearard_dist.data.sources.PACKAGES", ("filelock",))
    recipe = resolved(assets, tmp_path, auto={"tokens": "8k"})
    assert list(recipe.data.corpora) == ["source", "auto-code", "auto-text"]
    assert "no usable text for auto-quiz" in caplog.text
    cache = token_preparation.prepare(RunFolder(tmp_path), recipe, tiny.tokenizer(), 301, held_out_tokens=500)
    assert list(cache.held_out) == ["source"]
