"""The first release's recipes and run folders give the samples that they gave then."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from linearard_dist.config.reader import load_recipe, validate
from linearard_dist.config.schema import Recipe
from linearard_dist.data.samples import Sampler
from linearard_dist.data.tokens import Vocabulary
from linearard_dist.errors import InputError
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.text import load_held_out, load_sampler
from tests.data.helpers import stage, start
from tests.releases.sample_hashes import built_in_hash, hash_samples
from tests.support import tiny

RELEASE = Path(__file__).parent.parent / "releases/format-1"
HASHES = json.loads((RELEASE / "samples.json").read_text())
RUNS = ("qkv", "lora", "padded")


@pytest.fixture
def release(tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASE, tmp_path / "release")
    for data in folder.glob("*.jsonl"):
        os.utime(data, (0, 0))  # as it was: older than the runs
    monkeypatch.chdir(folder)
    return folder


def resumed_hash(recipe, longer=None):
    run = start(longer or recipe, tiny.tokenizer(), vocab=301)
    return hash_samples(recipe, load_sampler(run, longer or recipe, 256))


def with_a_stage(recipe):
    tree = recipe.model_dump(mode="json")
    return validate(Recipe, tree | {"stages": [*tree["stages"], stage(50, 2)]})


@pytest.mark.parametrize("name", sorted(HASHES.keys() - set(RUNS)))
def test_built_in_recipes(name):
    assert built_in_hash(load_recipe(name), Sampler, Vocabulary) == HASHES[name]


@pytest.mark.parametrize("cut", ["", "-cut"])
@pytest.mark.parametrize("name", RUNS)
def test_run_folders(release, caplog, name, cut):
    recipe = load_recipe(f"{name}.yaml", [f"output={name}{cut}"])
    assert resumed_hash(recipe) == resumed_hash(recipe) == HASHES[name]
    assert ("with the run's own tokens" in caplog.text) == (name == "padded")
    assert np.array_equal(*(np.load(folder / f"{name}{cut}/held_out.npy") for folder in (release, RELEASE)))


def test_a_fresh_run_of_an_old_recipe(release):
    assert resumed_hash(load_recipe("qkv.yaml", ["output=fresh"])) == HASHES["qkv"]


@pytest.mark.parametrize("name", ["qkv", "padded"])
def test_changed_data_is_refused(release, name):
    recipe = load_recipe(f"{name}.yaml")
    data = Path(recipe.data.source[0])
    data.write_text("".join(data.read_text().splitlines(keepends=True)[1:]))
    with pytest.raises(InputError, match="this is not the data"):
        resumed_hash(recipe)


def test_old_data_under_another_name_is_refused(release):
    with pytest.raises(InputError, match="this is not the data"):
        resumed_hash(load_recipe("padded.yaml", ["data.source=text.jsonl"]))


def test_a_further_stage_survives_a_crash_before_the_text_is_saved(release):
    recipe = load_recipe("qkv.yaml")
    start(with_a_stage(recipe), tiny.tokenizer(), vocab=301, crash=True)
    assert resumed_hash(recipe, with_a_stage(recipe)) == HASHES["qkv"]
    assert np.array_equal(np.load("qkv/held_out.npy"), np.load(RELEASE / "qkv/held_out.npy"))


def test_tokens_that_todays_readers_would_not_give_cannot_be_continued_or_rebuilt(release):
    recipe = load_recipe("padded.yaml")
    with pytest.raises(InputError, match="cannot tell which text is fresh"):
        resumed_hash(recipe, with_a_stage(load_recipe("padded.yaml", ["data.repeat=false"])))
    Path("padded/tokens.npy").unlink()
    with pytest.raises(InputError, match="missing or damaged, and cannot be rebuilt"):
        resumed_hash(recipe)


def test_more_held_out_text_is_found_from_any_folder(release, monkeypatch):
    kept = np.load("qkv/held_out.npy")
    monkeypatch.chdir(release.parent)
    more = load_held_out(RunFolder("release/qkv"), tiny.tokenizer(), 301, len(kept) + 100)["source"].tokens
    assert len(more) == len(kept) + 100
    assert np.array_equal(more[: len(kept)], kept)
