"""Names for the corpora that `--data [NAME=]SOURCE` gives."""

import re
from collections.abc import Sequence
from pathlib import Path

from linearard_dist.errors import InputError


def name_corpora(words: Sequence[str]) -> dict[str, str]:
    """Sources by name. One with no name is called after its file, as `books` for data/books.jsonl.gz."""
    matches = [None if Path(word).exists() else re.fullmatch(r"([\w-]+)=(.+)", word) for word in words]
    given = [match[1] for match in matches if match]
    if twice := [name for name in given if given.count(name) > 1]:
        raise InputError(f"--data: two corpora are named {twice[0]}: give each a name of its own")
    corpora: dict[str, str] = {}
    for word, match in zip(words, matches, strict=True):
        parts = (re.sub(r"[^\w-]+", "", part.rpartition(":")[2].partition(".")[0]) for part in Path(word).parts[::-1])
        name = stem = match[1] if match else next(filter(None, parts), "data")
        while not match and (name in corpora or name in given):
            name = f"{stem}-{int(name[len(stem) + 1 :] or 1) + 1}"
        corpora[name] = match[2] if match else word
    return corpora
