"""Finding what `data.source` names: files, folders, globs, saved datasets, Hub datasets or the built-in text."""

import glob
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from linearard_dist.config.data import Data
from linearard_dist.data.documents import Document, from_rows
from linearard_dist.data.formats import READERS, extension
from linearard_dist.errors import InputError, first_line

BUILT_IN_TEXT = "builtin:pydoc"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NOT_DATA = ("readme", "license", "licence")


def read_documents(sources: Sequence[str], data: Data, split: str) -> Iterator[Document]:
    """The documents of all sources in order, read only as far as the caller goes."""
    found = [(source, find_paths(source)) for source in sources]
    for source, paths in found:
        if source == BUILT_IN_TEXT:
            yield from _python_manual()
        elif not paths:
            yield from stream_dataset(source, data, split)
        for path in paths:
            yield from _saved_dataset(path, data, split) if path.is_dir() else READERS[extension(path)](path, data)


def find_paths(source: str) -> list[Path]:
    """A source's files and saved datasets, sorted. Empty if it is not on disk: the built-in text or a Hub id."""
    path = Path(source)
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(source, recursive=True)))  # noqa: PTH207
    if not matches:
        if source == BUILT_IN_TEXT or (_HUB_ID.fullmatch(source) and extension(path) not in READERS):
            return []
        raise InputError(f"{source}: no such file or folder (looked from {Path.cwd()}): check the data section")
    paths = list(dict.fromkeys(found for match in matches for found in _within(match)))
    if not paths:
        raise InputError(f"{source}: no data in a known format. Extensions: {' '.join(READERS)}, also with .gz or .zst")
    return paths


def _within(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        if extension(path) in READERS:
            yield path
    elif (path / "dataset_dict.json").exists() or ((path / "state.json").exists() and any(path.glob("*.arrow"))):
        yield path
    else:
        for child in sorted(path.iterdir()):
            if not child.name.startswith((".", "__MACOSX")) and child.stem.lower() not in _NOT_DATA:
                yield from _within(child)


def _python_manual() -> Iterator[Document]:
    from pydoc_data.topics import topics

    for text in dict.fromkeys(topics[name] for name in sorted(topics)):
        yield Document(text.strip(), BUILT_IN_TEXT)


def _saved_dataset(path: Path, data: Data, split: str) -> Iterator[Document]:
    import datasets

    try:
        rows = datasets.load_from_disk(str(path))
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{path}: not a readable saved dataset ({first_line(error)})") from None
    if isinstance(rows, datasets.DatasetDict):
        if split not in rows:
            raise InputError(f"{path}: no split '{split}' among {list(rows)}: set data.split or data.validation_split")
        rows = rows[split]
    yield from from_rows(((row, f"{path}, row {number}") for number, row in enumerate(rows, 1)), data.column)


def stream_dataset(name: str, data: Data, split: str) -> Iterator[Document]:
    """A dataset by its Hub id, streamed, so that only the rows that are used are downloaded."""
    import datasets

    try:
        rows = datasets.load_dataset(name, data.subset, split=split, streaming=True)
    except Exception as error:  # datasets has no common class for "cannot be opened"
        raise InputError(
            f"{name}: neither a local path nor a Hub dataset that opens ({first_line(error)}). "
            "Check the name, data.subset and data.split, and `hf auth login` if it is gated"
        ) from None
    yield from from_rows(((row, f"{name}, row {number}") for number, row in enumerate(rows, 1)), data.column)
