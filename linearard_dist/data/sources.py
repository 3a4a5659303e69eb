"""Opens a corpus's sources (local files, a Hub dataset or built-in text) and streams their documents."""

import collections
import contextlib
import glob
import importlib.util
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from linearard_dist.config.data import Corpus, Data, ReadOptions
from linearard_dist.data import hub, remote_files
from linearard_dist.data.documents import Document, Skipped
from linearard_dist.data.file_discovery import expand_source, find_files, local_path, saved_splits
from linearard_dist.data.file_reader import EXTENSIONS, extension, read_file
from linearard_dist.errors import InputError, suggest
from linearard_dist.logs import ONCE

BUILT_IN_TEXT = "builtin:pydoc"
BUILT_IN_CODE = "builtin:packages"
BUILT_IN = (BUILT_IN_TEXT, BUILT_IN_CODE)
PACKAGES = ("numpy", "scipy", "torch", "transformers")  # whose Python files are `builtin:packages`
MIN_PACKAGE_FILE_BYTES = 1024  # smaller files are stubs
MAX_EXAMPLES = 3  # how many of the skipped things a warning names

log = logging.getLogger(__name__)

DocumentReader = Callable[[], Iterator[Document | Skipped]]  # each call reads one file from its start


class SkipCounter:
    """Counts skipped rows, files and sources, and logs one warning for each reason, with the first few examples."""

    def __init__(self) -> None:
        self._counts = collections.Counter[str]()
        self._examples = collections.defaultdict[str, list[str]](list)

    def add(self, skipped: Skipped) -> None:
        self._counts[skipped.what] += 1
        if self._counts[skipped.what] <= MAX_EXAMPLES:
            self._examples[skipped.what].append(skipped.where)

    def filter(self, items: Iterable[Document | Skipped]) -> Iterator[Document]:
        """Yield the documents among `items`, and count the rest."""
        for item in items:
            if isinstance(item, Skipped):
                self.add(item)
            else:
                yield item

    def report(self) -> None:
        for reason, count in self._counts.items():
            examples = "; ".join(self._examples[reason])
            if count > MAX_EXAMPLES:
                examples += "; ..."
            log.warning("Skipped %s (%d): %s", reason, count, examples, extra=ONCE)


def read_documents(sources: Sequence[str], options: ReadOptions, split: str) -> Iterator[Document]:
    """Stream the documents of all sources in order. What was skipped is logged when the iteration ends or is dropped.

    Args:
        sources: paths, globs, bucket URLs, Hub ids or names of built-in text.
        options: the corpus's settings, such as its column and encoding.
        split: the split to read, in the sources that have splits.
    """
    for source in sources:
        is_local(source)  # a wrong path is reported before any reading
    skips = SkipCounter()
    try:
        for source in sources:
            items = itertools.chain.from_iterable(read() for read in shards(source, options, split, skips))
            is_empty = True
            for document in skips.filter(items):
                is_empty = False
                yield document
            if is_empty:
                skips.add(Skipped("sources that hold no document", source))
    finally:
        skips.report()


def shards(source: str, options: ReadOptions, split: str, skips: SkipCounter) -> list[DocumentReader]:
    """Return a reader for each file of a source, and add the files that are left out to `skips`."""
    if source == BUILT_IN_TEXT:
        return [_read_python_manual]
    if source == BUILT_IN_CODE:
        return [partial(read_file, path, options) for path in _package_files(PACKAGES)]
    if is_local(source):
        files = find_files(source, split)
        for skipped in files.skipped:
            skips.add(skipped)
        return [partial(_download_and_read, path, options) for path in files.paths]
    dataset = hub.open_dataset(source, options, split)
    return [partial(hub.read_shard, dataset, index, source, options) for index in range(dataset.num_shards)]


def is_local(source: str) -> bool:
    """Return True for files, on disk or in a bucket, and False for built-in text and Hub ids.

    Raises:
        InputError: the source is none of these.
    """
    if expand_source(source):
        return True
    if source in BUILT_IN:
        return False
    if hub.HUB_ID.fullmatch(source) and extension(Path(source)) not in EXTENSIONS:
        return False
    if source.startswith("builtin:"):
        raise InputError(f"{source}: no such built-in text: {suggest(source, BUILT_IN)}")
    raise InputError(f"{source}: no such file or folder (looked from {Path.cwd()}): check the data section")


def on_hub(source: str) -> bool:
    return source not in BUILT_IN and not is_local(source)


def local_files(sources: Iterable[str], split: str) -> list[Path]:
    """Return the files that are read for one split of the local sources."""
    return [path for source in sources if is_local(source) for path in find_files(source, split).paths]


def validation_sources(corpus: Corpus) -> tuple[str, ...]:
    """Return `validation`, or else the local sources that have a validation split beside the training split."""
    if corpus.validation:
        return corpus.validation
    if corpus.split == corpus.validation_split:
        return ()
    local = filter(is_local, corpus.source)
    return tuple(source for source in local if corpus.validation_split in _splits_of(source, corpus.split))


def all_sources(data: Data) -> list[str]:
    """Return the training and validation sources of every corpus."""
    return [source for corpus in data.corpora.values() for source in (*corpus.source, *(corpus.validation or ()))]


def relocated(data: Data, relocate: Callable[[str], str]) -> Data:
    """Return a copy of `data` in which every source is replaced by `relocate(source)`."""
    corpora = {}
    for name, corpus in data.corpora.items():
        source = tuple(map(relocate, corpus.source))
        validation = corpus.validation and tuple(map(relocate, corpus.validation))
        corpora[name] = corpus.model_copy(update={"source": source, "validation": validation})
    return data.model_copy(update={"corpora": corpora})


def seen_from(folder: Path, source: str) -> str:
    """Resolve a relative path or glob against `folder`. A source that is not found there is returned unchanged."""
    for root in (folder, Path(glob.escape(str(folder)))):  # a glob needs the folder's own brackets escaped
        with contextlib.suppress(OSError):
            if expand_source(str(root / source)):
                return str(root / source)
    return source


def _splits_of(source: str, split: str) -> Iterable[str]:
    return saved_splits(Path(local_path(source))) or find_files(source, split).splits


def _download_and_read(path: Path, options: ReadOptions) -> Iterator[Document | Skipped]:
    return read_file(remote_files.download(path), options)


def _read_python_manual() -> Iterator[Document]:
    from pydoc_data.topics import topics

    distinct_texts = dict.fromkeys(topics[name] for name in sorted(topics))
    for text in distinct_texts:
        yield Document(text.strip(), BUILT_IN_TEXT)


@cache
def _package_files(packages: tuple[str, ...]) -> list[Path]:
    """Return the Python files of those `packages` that are installed, without their tests and stubs."""
    files = []
    for name in packages:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            continue
        root = Path(spec.origin).parent
        for path in sorted(root.rglob("*.py")):
            if "tests" not in path.relative_to(root).parts and path.stat().st_size >= MIN_PACKAGE_FILE_BYTES:
                files.append(path)
    return files
