"""Putting a question to a model in the form that it expects: through its chat template, if it has one."""

import contextlib
from typing import Any

from linearard_dist.data.documents import Messages
from linearard_dist.data.template import TODAY

_MARK = "XMARKX"
# Some templates write today's date, and some open every reply with thoughts.
_PINNED = {"date_string": TODAY.strftime("%d %b %Y"), "strftime_now": TODAY.strftime, "enable_thinking": False}


class Template:
    def __init__(self, tokenizer: Any, bos: int | None) -> None:
        self._tokenizer = tokenizer
        self.is_chat = bool(tokenizer.chat_template)
        parts = (self.render([{"role": "user", "content": _MARK}]) or "").split(_MARK) if self.is_chat else []
        self._closing = parts[1] if len(parts) == 2 else " "
        self.opening = self.encode(parts[0]) if len(parts) == 2 else [] if bos is None else [bos]

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def encode_within(self, text: str) -> list[int]:
        """As in the middle of a text, without the space that some tokenizers put first. It starts with no letter."""
        return self.encode(f"a{text}")[len(self.encode("a")) :]

    def ask(self, question: str, lead_in: str) -> list[int]:
        """What follows `opening` and a context: the question, the end of the turn, and the reply's first words."""
        return self.encode_within(question + self._closing + lead_in)

    def render(self, messages: Messages, for_reply: bool = True) -> str | None:
        """None if the template refuses the messages, as some do a system prompt."""
        with contextlib.suppress(Exception):  # a template is a program, and may raise anything
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=for_reply, **_PINNED
            )
        return None

    def ends(self) -> set[int]:
        """The end-of-sequence token, and the first special token that the template puts after a reply."""
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
        after = self.encode((self.render(exchange, for_reply=False) or "").partition(_MARK)[2])
        special = [token for token in after if token in self._tokenizer.added_tokens_decoder]
        return {self._tokenizer.eos_token_id, *special[:1]} - {None}
