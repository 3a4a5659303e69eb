import collections
import re

import numpy as np
import pytest

from linearard_dist.config.evaluation import NEEDLE_TASKS, TASKS
from linearard_dist.evaluation import statistics
from linearard_dist.evaluation.tasks import PromptMaker, TooShortError, score
from tests.support import tiny


def maker(seed=0):
    return PromptMaker(
        tiny.tokenizer(), np.array(tiny.tokenizer()(" ".join(tiny.documents()))["input_ids"][1:]), 0, seed
    )


def solve(task, text):
    """The answer, read from the prompt's text alone."""
    body, question = text.rsplit("\n", 1)
    if task in NEEDLE_TASKS:
        return [code for key, code in re.findall(r"codes for (\S+) is: (\d{7})\.", body) if key in question]
    if task == "variable_tracking":
        holders = [re.search(r"\d+", question)[0]]
        holders += (name for name, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", body) if source in holders)
        return holders[1:]
    counts = collections.Counter(body.split("\n", 1)[1].replace("...", "").split())
    return [word for word, _ in counts.most_common(10 if task == "common_words" else 3)]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("length", [1501, 32768])
def test_prompts_have_the_stated_length_and_one_right_answer(task, length):
    prompts = maker()
    for index in range(3):
        prompt = prompts.make(task, length, index)
        assert len(prompt.tokens) + prompts.reply_tokens(task) == length
        right = " " + ", ".join(solve(task, tiny.tokenizer().decode(prompt.tokens)))
        assert len(tiny.tokenizer()(right)["input_ids"]) <= prompts.reply_tokens(task)
        assert score(right, prompt.answers) == 100
        assert score(", ".join(prompts.make(task, length, index + 7).answers), prompt.answers) == 0
        assert score("", prompt.answers) == 0


def test_part_marks():
    assert score("it is 1234567, or 7654320", ["1234567", "7654321"]) == 50


def test_needles_lie_at_their_depth_and_follow_the_seed():
    for index in range(5):
        prompt = maker().make("single", 8192, index)
        text = tiny.tokenizer().decode(prompt.tokens)
        assert text.index(prompt.answers[0]) / len(text) == pytest.approx(prompt.depth, abs=0.03)
    assert maker().make("single", 512, 0) == maker().make("single", 512, 0) != maker(1).make("single", 512, 0)


@pytest.mark.parametrize("task", TASKS)
def test_a_length_with_no_room_is_not_faked(task):
    with pytest.raises(TooShortError):
        maker().make(task, 100, 0)


def test_intervals_match_textbook_values():
    assert statistics.percentage([100] * 8 + [0] * 2) == pytest.approx(
        {"value": 80, "low": 49.02, "high": 94.33, "samples": 10}, abs=0.01
    )
    assert statistics.mean([1, 2, 3, 4, 5]) == pytest.approx(
        {"value": 3, "low": 1.04, "high": 4.96, "samples": 5}, abs=0.01
    )


def test_a_paired_ratio_is_as_certain_as_its_differences_and_counts_a_group_once():
    below = np.random.default_rng(0).uniform(1, 100, 40).tolist()
    assert statistics.ratio([2 * x for x in below], below) == {"value": 2, "low": 2, "high": 2, "samples": 40}
    plain = statistics.mean([3, 4, 5, 8])
    assert statistics.ratio([3, 4, 5, 8], [1] * 4) == pytest.approx(plain)
    assert statistics.ratio([3, 4, 5, 8] * 9, [1] * 36, [0, 1, 2, 3] * 9) == pytest.approx(plain | {"samples": 36})
    assert statistics.ratio([1, 2], [0, 0]) is None
