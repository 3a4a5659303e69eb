"""A chat as the tokenizer's template writes it, and where the replies stand in that text."""

import datetime
import logging
import os
import re
from typing import Any

from linearard_dist.data.decoding import printable
from linearard_dist.data.documents import Chat, Messages
from linearard_dist.errors import InputError, first_line

TODAY = datetime.datetime(2024, 7, 26)  # for templates that write the date, which must not change on a resume
_FIELDS = "".join(f"|replace('%{code}', '{TODAY:%{code}}')" for code in ("-d", "-m", *"aAbBdeFHIjmMpSTyY"))
# transformers passes no functions to a template, so a macro takes the place of its clock.
_CLOCK = "{% macro strftime_now(format) %}{{ format" + _FIELDS + " }}{% endmacro %}\n"
_STAND_IN = "7c1f09e4reply5b2d"
_REPLY = {"role": "assistant", "content": _STAND_IN}

log = logging.getLogger(__name__)


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s*(?:{'|'.join(map(re.escape, added)) or '(?!)'})")
        self._warned = False

    def render(self, chat: Chat, where: str) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the characters of each reply, its end-of-turn token included."""
        if not self._tokenizer.chat_template:
            raise InputError(f"{where}: this is a chat, and the model has no chat template: use a chat model, or text")
        text = self._write(chat.messages, chat, where)
        calls = [call["function"]["name"] for message in chat.messages for call in message.get("tool_calls", ())]
        if not self._warned and not all(name in text for name in calls):
            self._warned = True
            log.warning("%s: the model's chat template leaves out tool calls, here and in any later chat", where)
        replies = [at for at, message in enumerate(chat.messages) if message["role"] == "assistant"]
        return text, [self._reply(text, chat, at, where) for at in replies if at >= chat.prompt_turns]

    def _reply(self, text: str, chat: Chat, at: int, where: str) -> tuple[int, int]:
        """Templates trim replies and write the last turn in another way, so neither its text nor a prefix finds it.

        The whole chat with a stand-in for this one reply does: the two texts agree before it and after it.
        """
        earlier, later = chat.messages[:at], chat.messages[at + 1 :]
        probe = self._write([*earlier, _REPLY, *later], chat, where)
        before, found, after = probe.partition(_STAND_IN)
        if not found:
            raise InputError(f"{where}: the model's chat template leaves out the reply in turn {at + 1}")
        start, stop = _agreement(before, text), len(text) - _agreement(after[::-1], text[::-1])
        if earlier:  # what the template adds after the generation prompt, such as empty thinking, is the model's to say
            prompt = self._write(earlier, chat, where, prompt=True)
            if len(prompt) < start and text.startswith(prompt) and prompt != self._write(earlier, chat, where):
                start = len(prompt)
        if token := self._end_of_turn.match(text, stop):
            return start, token.end()
        ending = self._write([*earlier, _REPLY], chat, where).partition(_STAND_IN)[2].rstrip()  # in plain words
        return start, stop + _agreement(ending, text[stop:])

    def _write(self, messages: Messages, chat: Chat, where: str, prompt: bool = False) -> str:
        options = {"tools": chat.tools, "add_generation_prompt": prompt, "date_string": f"{TODAY:%d %b %Y}"}
        try:
            template = self._tokenizer.get_chat_template(tools=chat.tools)
            template = _CLOCK + template if "strftime_now" in template else template
            return self._tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            reason = printable(first_line(error))
            raise InputError(f"{where}: the model's chat template refuses this chat ({reason})") from None


def _agreement(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 (these are no paths)
