import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from linearard_dist.data.quiz import FRAMES, QUESTIONS, questions, quiz
from linearard_dist.evaluation.gates import qa

PASSAGES = [
    f"The bridge at Town{n} was completed in {1900 + n} by the engineer Ada{n} Stone. It carries a railway to this day."
    for n in range(12)
]


@given(
    st.lists(
        st.sampled_from(["The", "Paris,", "1889", "--", "(...)", "remarkable", "漢字", "a", ".", "\n"]), max_size=60
    )
)
def test_every_answer_stands_in_its_passage(words):
    passage = " ".join(words)
    asked = list(questions(passage, np.random.default_rng(0)))
    assert len(asked) <= QUESTIONS
    assert all(answer and answer in passage and question.endswith("?") for question, answer in asked)


@pytest.mark.parametrize("as_chat", [False, True])
def test_questions_come_after_their_passage_and_never_in_the_words_of_the_gate(as_chat):
    row = quiz(PASSAGES, as_chat, np.random.default_rng(0))
    text = "\n".join(turn["content"] for turn in row["messages"]) if as_chat else row["text"]
    replies = [(text.index(line), line.removeprefix(f"{reply} ")) for line in text.splitlines() for _, reply in FRAMES
               if line.startswith(f"{reply} ")]  # fmt: skip
    assert len(replies) == QUESTIONS * len(PASSAGES)
    assert all(answer in text[:place] for place, answer in replies)
    assert all(passage in text for passage in PASSAGES)
    assert not any(words in text for words in ("Question:", "Answer:", qa.HEAD))


def test_text_that_yields_no_question_is_kept():
    assert quiz(["短い文。", "Too short."], False, np.random.default_rng(0)) == {"text": "短い文。\n\nToo short."}
