import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from linearard_dist.evaluation.gates import qa
from linearard_dist.extend.quiz import MAX_QUESTIONS, PREFIXES, make_questions, make_quiz, without_unfinished_sentence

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
    asked = list(make_questions(passage, np.random.default_rng(0)))
    assert len(asked) <= MAX_QUESTIONS
    assert all(answer and answer in passage and question.endswith("?") for question, answer in asked)


def as_characters(texts):
    return [list(map(ord, text)) for text in texts]


def test_only_the_rest_of_an_answer_is_scored_and_its_passage_comes_first():
    ids, labels = make_quiz(PASSAGES, as_characters, np.random.default_rng(0))
    text = "".join(map(chr, ids))
    scored = "".join("\n" if label == -100 else chr(label) for label in labels)
    answers = list(re.finditer(".+", scored))
    assert len(answers) == MAX_QUESTIONS * len(PASSAGES)
    for answer in answers:
        before = text[: answer.start()]
        assert before.endswith(tuple(f"\n{reply} " for _, reply in PREFIXES))  # here the space is the first token
        assert any(answer[0] in passage and passage in before for passage in PASSAGES)
    assert not any(words in text for words in ("Question:", "Answer:", qa.HEAD))


def test_text_that_yields_no_question_is_kept():
    row = make_quiz(["短い文。", "Too short."], as_characters, np.random.default_rng(0))
    assert row == (list(map(ord, "\n\n短い文。\n\nToo short.")), [-100] * 18)


@pytest.mark.parametrize(
    "sentence",
    [
        "这条河在很多年以前被北田村的议会改过道。",
        "この川は昔、村の議会によって流れを変えられました。",
        "यह नदी कई साल पहले गाँव की सभा ने मोड़ दी थी।",
        "Реку много лет назад отвёл совет деревни Северное.",
        "แม่น้ำสายนี้ถูกเปลี่ยนเส้นทางโดยสภาหมู่บ้าน\n",
    ],
)
def test_there_are_questions_in_any_script(sentence):
    assert without_unfinished_sentence(f"{sentence} {sentence[:5]}") == sentence.strip()
    (_, answer), *_ = make_questions(sentence, np.random.default_rng(0))
    assert answer in sentence
    assert 2 < len(answer) < len(sentence) / 2
