"""Synthetic data: the teacher's text, chats and quizzes, and records, to anchor skills that the user's data lacks."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from linearard_dist import progress
from linearard_dist.config.data import AUTO_CHAT, AUTO_QUIZ, AUTO_RECORDS, AUTO_TEXT
from linearard_dist.data.chat_template import NO_THINKING, PLACEHOLDER, ChatTemplate
from linearard_dist.data.documents import Messages
from linearard_dist.data.row_parser import IGNORED_LABEL
from linearard_dist.data.vocabulary import Vocabulary
from linearard_dist.errors import InputError
from linearard_dist.extend.quiz import make_quiz, without_unfinished_sentence
from linearard_dist.extend.records import record_rows
from linearard_dist.extend.sampling import Decoding, Prompt, SampleFunction

MIN_ROWS = 8
PASSAGE_TOKENS = 160
REPLY_TOKENS = 256
QUESTION_TOKENS = 80  # about, for all questions on a passage
QUIZZES_PER_PASSAGE = 4
# Some models nearly always end a text right after their start token, so the end is suppressed at first.
MIN_PASSAGE_TOKENS = 32
MIN_TURN_TOKENS = 4

JsonRow = dict[str, Any]  # a line of a corpus file


class SyntheticGenerator:
    """Samples the synthetic corpora from the teacher.

    Args:
        sample: continues prompts with the teacher.
        tokenizer: the teacher's.
        length: of the samples that the text is for. Nothing that is generated is longer.
        seed: the recipe's.
    """

    def __init__(self, sample: SampleFunction, tokenizer: Any, length: int, seed: int) -> None:
        self._sample_ids = sample
        self._tokenizer = tokenizer
        self._length = length
        self._template = ChatTemplate(tokenizer)
        self._known_passages: list[str] = []
        self._planned_passages = 0
        self._seed = [seed, 4]
        self._rng = np.random.default_rng(self._seed)
        self._sample_calls = itertools.count(1)  # from 1, since NumPy ignores zeros at the end of a seed
        bos = Vocabulary.of(tokenizer, len(tokenizer)).bos
        self._opening = [] if bos is None else [bos]
        self._stop_ids = sorted(self._template.stop_ids())
        if tokenizer.eos_token_id is None:
            raise InputError("model: neither its tokenizer nor its config names an end token: set eos_token")
        self._start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self._suppressed_ids = sorted(special - set(self._stop_ids))  # they would be dropped from the text anyway

    def generate_all(self, amounts: Mapping[str, int]) -> dict[str, list[JsonRow]]:
        """Return the rows of each corpus, given about how many tokens it is to have.

        All passages are generated together, since a small model decodes a large batch as fast as a small one.
        """
        counts = {corpus: self._text_count(tokens) for corpus, tokens in amounts.items()}
        self._planned_passages = max(counts.get(AUTO_TEXT, 0), _quiz_passages(counts.get(AUTO_QUIZ, 0)))
        return {corpus: self.generate(corpus, tokens) for corpus, tokens in amounts.items()}

    def generate(self, corpus: str, tokens: int) -> list[JsonRow]:
        """Return about `tokens` tokens of one of the synthetic corpora. Empty texts are left out."""
        if corpus == AUTO_RECORDS:
            return self._records(max(-(-tokens // self._length), MIN_ROWS))
        make_rows = {AUTO_TEXT: self._texts, AUTO_QUIZ: self._quizzes, AUTO_CHAT: self._chats}[corpus]
        with progress.phase(f"Generating {corpus}", unit="tokens"):
            return make_rows(self._text_count(tokens))

    def _text_count(self, tokens: int) -> int:
        return max(tokens // min(REPLY_TOKENS, self._length // 2), MIN_ROWS)

    def _texts(self, count: int) -> list[JsonRow]:
        return [{"text": text} for text in self._passages(count)]

    def _chats(self, count: int) -> list[JsonRow]:
        """A quarter have a system prompt, and a third have a second exchange."""
        chats: list[Messages] = [[] for _ in range(count)]
        self._add_turn(chats[::4], "system", 32)
        for subset in (chats, chats[::3]):
            self._add_turn(subset, "user", 64)
            self._add_turn(subset, "assistant", REPLY_TOKENS, temperature=0.7)
        complete = [chat for chat in chats if chat and chat[-1]["role"] == "assistant"]
        usable = [chat for chat in complete if all(turn["content"] for turn in chat)]
        return [{"messages": chat, "chat_template_kwargs": NO_THINKING} for chat in usable]

    def _quizzes(self, count: int) -> list[JsonRow]:
        """Each passage is in several quizzes, among other passages and with other questions."""
        texts = self._passages(_quiz_passages(count))
        passages = [without_unfinished_sentence(self._start_of(text)) for text in texts]
        encode = self._template.encode_each_within
        per_quiz = max(self._length // (PASSAGE_TOKENS + QUESTION_TOKENS), 2)
        rows = []
        for _ in range(QUIZZES_PER_PASSAGE):
            shuffled = [passages[index] for index in self._rng.permutation(len(passages))]
            for first in range(0, len(shuffled), per_quiz):
                ids, labels = make_quiz(shuffled[first : first + per_quiz], encode, self._rng)
                rows.append(self._labelled_row(ids, labels))
        return rows

    def _records(self, count: int) -> list[JsonRow]:
        rows = record_rows(self._tokenizer, self._length - len(self._opening), self._rng)
        with progress.phase(f"Generating {AUTO_RECORDS}", count, "tables") as phase:
            return [self._labelled_row(*next(rows)) for _ in phase.track(range(count))]

    def _labelled_row(self, ids: list[int], labels: list[int]) -> JsonRow:
        return {"input_ids": self._opening + ids, "labels": [IGNORED_LABEL] * len(self._opening) + labels}

    def _start_of(self, passage: str) -> str:
        """About its first `PASSAGE_TOKENS` tokens."""
        return passage[: len(passage) * PASSAGE_TOKENS // len(self._template.encode(passage))]

    def _passages(self, count: int) -> list[str]:
        """Return up to `count` passages. The corpora share them, so only those that are still missing are generated."""
        missing = max(count, self._planned_passages) - len(self._known_passages)
        self._planned_passages = 0
        self._known_passages += self._new_passages(max(missing, 0))
        return [text for text in self._known_passages[:count] if text]

    def _new_passages(self, count: int) -> list[str]:
        """A chat model opens a turn where a base model opens a text, so its replies serve as passages."""
        if not self._template.is_chat:
            return self._sample([[self._start]] * count, MIN_PASSAGE_TOKENS, REPLY_TOKENS)
        chats: list[Messages] = [[] for _ in range(count)]
        self._add_turn(chats, "user", 32)
        self._add_turn(chats, "assistant", REPLY_TOKENS)
        return [chat[1]["content"] for chat in chats if len(chat) == 2]

    def _add_turn(self, chats: list[Messages], role: str, max_tokens: int, temperature: float = 1.0) -> None:
        """Append a turn to each chat that the template allows. Given its opening, a model writes any role's turn."""
        open_chats = []
        prompts = []
        for chat in chats:
            if role == "assistant":
                text = self._template.render(chat)
            else:
                text = self._template.render(
                    [*chat, {"role": role, "content": PLACEHOLDER}], add_generation_prompt=False
                )
            if text and (role == "assistant" or PLACEHOLDER in text):
                open_chats.append(chat)
                prompts.append(self._template.encode(text.partition(PLACEHOLDER)[0]) or [self._start])
        contents = self._sample(prompts, MIN_TURN_TOKENS, max_tokens, temperature)
        for chat, content in zip(open_chats, contents, strict=True):
            chat.append({"role": role, "content": content})

    def _sample(
        self, prompts: Sequence[list[int]], min_tokens: int, max_tokens: int, temperature: float = 1.0
    ) -> list[str]:
        """Return a continuation of each prompt. Its seed follows from the recipe's, this call and its place in it."""
        max_tokens = min(max_tokens, self._length // 4)
        decoding = Decoding(min(min_tokens, max_tokens), max_tokens, temperature, self._stop_ids, self._suppressed_ids)
        call = next(self._sample_calls)
        seeded = [Prompt(ids, [*self._seed, call, row]) for row, ids in enumerate(prompts)]
        continuations = self._sample_ids(seeded, decoding)
        return [self._tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in continuations]


def _quiz_passages(texts: int) -> int:
    """How many passages make quizzes with as many tokens as so many texts."""
    return -(-texts // 2)
