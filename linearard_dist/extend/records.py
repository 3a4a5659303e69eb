"""Builds the records corpus: tables of near-identical lines with random keys, some of which are repeated later.

Drills are sparse facts in prose, but a real look-up is among hundreds of records that differ only in their ids. `lm`
scores the value of a repeated line. A table has no wording of its own, and no layout that an evaluation uses.
"""

import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from linearard_dist.data.chat_template import ChatTemplate
from linearard_dist.data.row_parser import IGNORED_LABEL

# The text of a line before and after its value. {0} is the key, and {1} to {3} are the table's field names.
LAYOUTS = (
    ("{0},", ""),
    ("{0}\t", ""),
    ("{0} = ", ""),
    ("{0} -> ", ""),
    ("| {0} | ", " |"),
    ('"{0}": "', '",'),
    ("{1}={0} {2}=", ""),
    ("[{0}] {2} ", ""),
    ("{1} {0} {2} {3} ", "."),
    ("{1}[{0}] = ", ";"),
    ('<{1} {2}="{0}">', "</{1}>"),
    ('{{"{1}": "{0}", "{2}": "', '"}}'),
)
ALPHABETS = (string.digits, string.hexdigits[:16], string.ascii_uppercase + string.digits, string.ascii_lowercase)
TABLE_SHARE = (0.5, 0.8)  # the least and the most of a row's tokens that come before the first repeated line
OTHER_LAYOUT_SHARE = 0.5  # of the rows repeat their lines in another layout
LINES_AT_ONCE = 32
WORD_CANDIDATES = 4096  # so many tokens are looked at for words

Encode = Callable[[list[str]], list[list[int]]]


def record_rows(tokenizer: Any, length: int, rng: np.random.Generator) -> Iterator[tuple[list[int], list[int]]]:
    """Yield rows of `make_records` without end. Their words are the model's own tokens, and so in its languages."""
    tokens = tokenizer.batch_decode(rng.integers(len(tokenizer), size=(WORD_CANDIDATES, 1)))
    words = [token.strip() for token in tokens if token.strip().isalpha()] or ["item"]
    encode = ChatTemplate(tokenizer).encode_each_within
    while True:
        yield make_records(length, words, encode, rng)


def make_records(
    length: int, words: Sequence[str], encode: Encode, rng: np.random.Generator
) -> tuple[list[int], list[int]]:
    """Return the token ids and the labels of one row, which has `length` of each.

    Args:
        length: in tokens.
        words: for field names, and for some keys and values.
        encode: tokenizes pieces from the middle of a text.
        rng: chooses everything.
    """
    prefix, *names = (words[index] for index in rng.integers(len(words), size=4))
    prefix = f"{prefix}{rng.choice(list('-_/.#'))}" if rng.random() < 0.5 else ""
    draw_key = _string_maker(words, int(rng.integers(5, 10)), rng)
    draw_value = _string_maker(words, int(rng.integers(3, 8)), rng)
    before, after = LAYOUTS[rng.integers(len(LAYOUTS))]

    def opening(key: str) -> str:
        return "\n" + before.format(key, *names)

    def line(key: str) -> str:
        return opening(key) + values[key] + after.format(key, *names)

    values: dict[str, str] = {}
    table: list[str] = []  # its keys
    input_ids: list[int] = []
    table_tokens = length * rng.uniform(*TABLE_SHARE)
    while len(input_ids) < table_tokens:
        keys = [prefix + draw_key() for _ in range(LINES_AT_ONCE)]
        values = {key: draw_value() for key in keys} | values
        for key, ids in zip(keys, encode([line(key) for key in keys]), strict=True):
            if len(input_ids) < table_tokens:
                table.append(key)
                input_ids += ids
    labels = [IGNORED_LABEL] * len(input_ids)

    if rng.random() < OTHER_LAYOUT_SHARE:
        before, after = LAYOUTS[rng.integers(len(LAYOUTS))]
    while len(input_ids) < length:
        keys = [table[index] for index in rng.permutation(len(table))]
        openings = encode([opening(key).rstrip(" ") for key in keys])
        for question, ids in zip(openings, encode([line(key) for key in keys]), strict=True):
            input_ids += ids
            labels += [IGNORED_LABEL if index < len(question) else token for index, token in enumerate(ids)]
    return input_ids[:length], labels[:length]


def _string_maker(words: Sequence[str], characters: int, rng: np.random.Generator) -> Callable[[], str]:
    """Return a function that draws strings of one kind: codes with so many characters, or pairs of words."""
    kind = rng.integers(len(ALPHABETS) + 1)
    if kind == len(ALPHABETS):
        return lambda: "_".join(words[index] for index in rng.integers(len(words), size=2))
    alphabet = ALPHABETS[kind]
    return lambda: "".join(alphabet[index] for index in rng.integers(len(alphabet), size=characters))
