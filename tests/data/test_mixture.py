import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from linearard_dist.data.mixture import choose_corpora
from linearard_dist.errors import InputError
from tests.data.helpers import recipe_of, stage


def chosen(weights, *stages):
    corpora = {name: {"source": "unread", "weight": weight} for name, weight in weights.items()}
    return choose_corpora(recipe_of("run", {"corpora": corpora}, *stages))


@given(st.lists(st.floats(0.05, 50), min_size=1, max_size=9), st.integers(1, 4), st.integers(1, 4))
def test_any_40_samples_are_within_2_of_the_weights(weights, batch, mixed):
    stages = stage(64, 30, batch=batch, mix=[{"seq_len": 8, "batch": mixed}]), stage(512, 45)
    names = np.array(chosen({str(index): weight for index, weight in enumerate(weights)}, *stages))
    for index, weight in enumerate(weights):
        counts = np.convolve(names == str(index), np.ones(40), "valid")
        assert np.abs(counts - 40 * weight / sum(weights)).max() <= 2


@pytest.mark.parametrize(("weight", "short"), [(1, 1), (3, 3)])
def test_a_weight_is_a_share_of_the_tokens_where_lengths_differ(weight, short):
    names = chosen({"a": weight, "b": 1}, stage(1000, 40, mix=[{"seq_len": 10, "batch": short}]))
    assert names[:: short + 1].count("b") == 40 / (weight + 1)


def test_stages_and_mix_entries_choose_their_corpora():
    first = stage(8, 6, batch=2, corpora=["a", "b"], mix=[{"seq_len": 8, "corpora": {"off": 1, "a": 2}}])
    names = chosen({"a": 3, "b": 1, "off": 0}, first, stage(8, 8))
    assert collections.Counter(names[0:18:3] + names[1:18:3]) == {"a": 9, "b": 3}
    assert collections.Counter(names[2:18:3]) == {"a": 4, "off": 2}
    assert collections.Counter(names[18:]) == {"a": 6, "b": 2}


def test_a_mixture_must_name_known_corpora_with_some_weight():
    with pytest.raises(InputError, match=r"stages\.0\.mix\.0\.corpora: unknown corpus 'bok': did you mean 'book'"):
        chosen({"book": 1}, stage(8, 1, mix=[{"seq_len": 8, "corpora": "bok"}]))
    with pytest.raises(InputError, match=r"stages\.0\.corpora: every corpus here has weight 0"):
        chosen({"book": 0}, stage(8, 1))
