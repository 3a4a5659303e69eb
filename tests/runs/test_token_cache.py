import json
import os
import shutil
from pydoc_data.topics import topics

import pytest

from linearard_dist.errors import InputError
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.token_cache import load_held_out
from linearard_dist.runs.token_preparation import prepare
from tests.data.helpers import (
    VOCAB,
    chat_tokenizer,
    chats,
    jsonl,
    numbered,
    recipe_of,
    samples_of,
    stage,
    start,
    tokens_of,
)
from tests.support import tiny

FIRST, SECOND = stage(16, 10, batch=2), stage(40, 5)


@pytest.fixture
def data(tmp_path, monkeypatch):
    """By a relative path."""
    monkeypatch.chdir(tmp_path)
    numbered(tmp_path / "ids.jsonl", 300, 50)
    return {"source": "ids.jsonl"}


def held_out(path, wanted):
    return {name: one.tokens.tolist() for name, one in load_held_out(RunFolder(path), None, VOCAB, wanted).items()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_resume_has_the_same_samples_and_refuses_other_data(data, tmp_path):
    recipe = recipe_of("run", data, FIRST)
    assert tokens_of(samples_of(recipe)) == tokens_of(samples_of(recipe))
    numbered(tmp_path / "ids.jsonl", 300, 50, first=1)
    os.utime("ids.jsonl", (0, 0))
    with pytest.raises(InputError, match="this is not the data"):
        start(recipe)
    (tmp_path / "ids.jsonl").write_text("{")
    with pytest.raises(InputError, match=r"this is not the data.*line 1: broken JSON"):
        start(recipe)


def test_a_resume_notices_other_weights(tmp_path):
    sources = {name: numbered(tmp_path / f"{name}.jsonl", 50, 50, first) for name, first in (("a", 0), ("b", 5000))}

    def recipe(weight):
        corpora = {"a": sources["a"], "b": {"source": sources["b"], "weight": weight}}
        return recipe_of(tmp_path / "run", {"corpora": corpora}, FIRST)

    start(recipe(1))
    with pytest.raises(InputError, match="this is not the data"):
        start(recipe(3))


@pytest.mark.parametrize("name", ["tokens.npy", "held_out.npy", "marks.npy", "held_out.marks.npy", "held_out.json"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 140)])
def test_a_damaged_file_is_rebuilt(tmp_path, name, damage):
    recipe = recipe_of(tmp_path / "run", {"corpora": {"chat": chats(tmp_path / "chat.jsonl", 150)}}, FIRST)
    run = start(recipe, chat_tokenizer(), 200)
    intact, before = contents(run.path), load_held_out(run, chat_tokenizer(), VOCAB, 200)["chat"]
    damage(run.path / name)
    damaged, after = contents(run.path), load_held_out(run, chat_tokenizer(), VOCAB, 200)["chat"]
    assert (after.tokens.tolist(), after.conversations) == (before.tokens.tolist(), before.conversations)
    assert before.conversations
    assert contents(run.path) == damaged
    assert contents(start(recipe, chat_tokenizer(), 200).path) == intact


@pytest.mark.parametrize("crash", [False, True])
def test_further_stages_get_fresh_text_and_change_nothing_before_them(data, crash):
    before = tokens_of(samples_of(recipe_of("run", data, FIRST), held_out=100))
    kept = held_out("run", 100)
    start(recipe_of("run", data, FIRST, SECOND), held_out=100, crash=crash)
    second = tokens_of(samples_of(recipe_of("run", data, FIRST, SECOND), held_out=100))
    third = tokens_of(samples_of(recipe_of("run", data, FIRST, SECOND, FIRST), held_out=100))
    assert (second[:20], third[:25]) == (before, second)
    trained = [token for sample in third for token in sample]
    assert len(set(trained)) == len(trained) == 840
    more = held_out("run", 400)["source"]
    assert (len(more), more[:100]) == (400, kept["source"])
    assert set(more).isdisjoint(trained)


def test_a_further_stage_can_be_taken_back_or_find_too_little_text(data):
    before = tokens_of(samples_of(recipe_of("run", data, FIRST)))
    with pytest.raises(InputError, match="the recipe needs 40,320 tokens"):
        start(recipe_of("run", data, FIRST, stage(40, 1000)))
    start(recipe_of("run", data, FIRST, SECOND))
    assert tokens_of(samples_of(recipe_of("run", data, FIRST))) == before


def test_a_corpus_that_is_wholly_held_out_stays_so(tmp_path):
    a, b = numbered(tmp_path / "a.jsonl", 50, 50), numbered(tmp_path / "b.jsonl", 50, 50, 5000)
    data = {"corpora": {"a": a, "b": {"source": b, "weight": 0}}}
    start(recipe_of(tmp_path / "run", data, FIRST))
    with pytest.raises(InputError, match=r"data\.corpora\.b: .* holds all of this corpus out"):
        start(recipe_of(tmp_path / "run", data, FIRST, SECOND | {"corpora": {"b": 1}}))


def test_held_out_text_is_the_same_from_any_folder_and_after_a_move(data, tmp_path, tmp_path_factory, monkeypatch):
    start(recipe_of("runs/a", data, FIRST), held_out=40)
    expected = held_out("runs/a", 300)
    assert len(expected["source"]) == 300
    monkeypatch.chdir("runs")
    assert held_out("a", 300) == expected
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "work")
    (tmp_path / "ids.jsonl").unlink()
    assert held_out(moved / "runs/a", 300) == expected


def test_less_held_out_text_than_wanted_is_explained_unless_there_never_was_more(data, tmp_path, caplog):
    start(recipe_of("run", data, FIRST), held_out=40)
    assert 40 < len(held_out("run", 10**6)["source"]) < 15000
    assert "WARNING" not in caplog.text
    numbered(tmp_path / "ids.jsonl", 300, 50, first=1)
    assert len(held_out("run", 300)["source"]) == 40
    assert "the data has changed" in caplog.text
    (tmp_path / "ids.jsonl").unlink()
    (tmp_path / "run/held_out.npy").write_text("")
    assert held_out("run", 300) == {}
    assert "has lost the held-out tokens of source" in caplog.text


def test_preparing_writes_nothing_and_a_later_format_is_refused(data, tmp_path):
    recipe = recipe_of("run", data, FIRST)
    prepare(RunFolder("run"), recipe, None, VOCAB, 40)
    assert not (tmp_path / "run").exists()
    record = start(recipe).path / "text.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="has format 99"):
        start(recipe)


@pytest.mark.parametrize("source", [".", "**/*.json*"])
def test_an_output_inside_the_source_is_skipped(tmp_path, source):
    numbered(tmp_path / "z.jsonl", 50, 50)
    numbered(tmp_path / "runs/a/sampled/auto-text-a750c7e61368.jsonl", 50, 50, first=5000)  # precedes run.json
    recipe = recipe_of(tmp_path / "runs/a", {"source": str(tmp_path / source)}, FIRST)
    assert tokens_of(samples_of(recipe)) == tokens_of(samples_of(recipe))


def test_an_upgrade_of_the_built_in_text_does_not_end_a_run(assets, tmp_path, monkeypatch, caplog):
    own = shutil.copy(assets.text, tmp_path / "own.jsonl")
    recipe = recipe_of(tmp_path / "run", {"corpora": {"own": str(own), "manual": "builtin:pydoc"}}, FIRST)
    before = tokens_of(samples_of(recipe, chat_tokenizer()))
    monkeypatch.setattr("pydoc_data.topics.topics", {name: text.upper() for name, text in topics.items()})
    assert tokens_of(samples_of(recipe, chat_tokenizer())) == before
    assert "with the run's own tokens" in caplog.text
    longer = recipe.model_copy(update={"stages": recipe.stages * 2})
    assert tokens_of(samples_of(longer, chat_tokenizer()))[:20] == before
    jsonl(tmp_path / "own.jsonl", [{"text": text} for text in tiny.documents(seed=1)])
    with pytest.raises(InputError, match="this is not the data"):
        start(longer, chat_tokenizer())


def test_an_edit_to_a_file_beside_built_in_text_is_no_upgrade(assets, tmp_path):
    own = shutil.copy(assets.text, tmp_path / "own.jsonl")
    recipe = recipe_of(tmp_path / "run", {"source": ["builtin:pydoc", str(own)]}, stage(256, 400))
    start(recipe, chat_tokenizer())
    jsonl(own, [{"text": text} for text in tiny.documents(seed=1)])
    with pytest.raises(InputError, match="this is not the data"):
        start(recipe, chat_tokenizer())
