"""Reads a file of prose or source code as one document, in chunks, so that its size does not matter."""

from collections.abc import Iterator
from pathlib import Path

from linearard_dist.data.documents import Document, Skipped
from linearard_dist.data.text_io import SURROGATE, check_decoded, open_text
from linearard_dist.errors import InputError

# Sampling depends on where the chunks end. Another size gives other samples, and stops a resume.
READ_CHARS = 1 << 18


def read_text(path: Path, encoding: str | None, *, strip: bool) -> Iterator[Document | Skipped]:
    """Stream a text file.

    Args:
        path: the file, which may be compressed.
        encoding: `data.encoding`.
        strip: whether to remove the whitespace at the start and the end of the file.

    Yields:
        The chunks of the document, of which all but the last have `continues` set. For a blank file, one `Skipped`.
    """
    pending = ""
    for chunk in _read_chunks(path, encoding):
        if pending.strip():
            end = _start_of_last_gap(pending)
            yield Document(pending[:end], str(path), continues=True)
            pending = pending[end:] + chunk
        elif strip:
            pending = chunk.lstrip()
        else:
            pending = chunk

    if not pending.strip():
        yield Skipped("empty files", str(path))
    elif strip:
        yield Document(pending.rstrip(), str(path))
    else:
        yield Document(pending, str(path))


def _read_chunks(path: Path, encoding: str | None) -> Iterator[str]:
    line_number = 1
    with open_text(path, encoding) as file:
        while chunk := file.read(READ_CHARS):
            if not chunk.isascii() and SURROGATE.search(chunk):
                for number, line in enumerate(chunk.split("\n"), line_number):
                    check_decoded(line, f"{path}, line {number}")
            if "\0" in chunk:
                raise InputError(f"{path}: holds zero bytes, so it is not text: remove it, or set data.encoding")
            line_number += chunk.count("\n")
            yield chunk


def _start_of_last_gap(text: str) -> int:
    """Return where the whitespace before the last word starts, since tokenizers split there too, or else the end."""
    last_space = text.rstrip().rfind(" ")
    before_last_word = text[: last_space + 1].rstrip()
    return len(before_last_word) or len(text)
