"""Lets a run reuse what a sibling has computed: a run of the same user in the same parent folder.

A run offers a file by writing a hidden checksum beside it. That covers the file's content, a key of its inputs,
this package's code and the libraries' versions. A sibling is only ever read, and an unreadable one is skipped.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import linearard_dist
from linearard_dist.hashing import digest, hash_file
from linearard_dist.models import hub
from linearard_dist.models.fingerprint import fingerprint
from linearard_dist.runs import atomic
from linearard_dist.runs.auxiliary_files import CODE_FILES
from linearard_dist.runs.folder import versions

SWITCH = "LINEARARD_REUSE"  # an environment variable. With 0, no sibling is read


def model_key(model: str) -> str:
    """Return a hash of a model's weights and config, and of its tokenizer, chat template, stop tokens and code."""
    folder = hub.local_folder(model, hub.AUXILIARY_FILES)
    return digest([fingerprint(model), _hashes(folder, (*hub.AUXILIARY_FILES, *CODE_FILES))])


def offer(path: Path, key: str) -> None:
    """Let siblings reuse this file of a run, as it is now. `key` is a hash of what it was computed from."""
    atomic.write_text(_checksum_path(path), f"{_full_key(key)} {hash_file(path)}")


def read_offered(path: Path, key: str) -> bytes | None:
    """Return a file's content, if it was offered under `key` by the same code and has not changed since."""
    with contextlib.suppress(OSError, ValueError):
        offered_key, checksum = _checksum_path(path).read_text().split()
        if offered_key == _full_key(key):
            content = path.read_bytes()
            if hashlib.sha256(content).hexdigest() == checksum:
                return content
    return None


def from_siblings(run_path: Path, names: Sequence[Path], key: str) -> Iterator[tuple[Path, list[bytes]]]:
    """Yield each sibling that offers all these files under `key`, with their contents. The newest comes first.

    Args:
        run_path: the folder of the run that asks.
        names: the files, relative to a run's folder.
        key: as in `offer`.
    """
    if os.environ.get(SWITCH) == "0":
        return
    for sibling in _siblings(run_path.resolve()):
        offered = (read_offered(sibling / name, key) for name in names)
        contents = [content for content in offered if content is not None]
        if len(contents) == len(names):
            yield sibling, contents


def _siblings(run_path: Path) -> list[Path]:
    """Another user's folder is left out: it could put any text into this run's training."""
    times = {}
    with contextlib.suppress(OSError):
        for path in run_path.parent.iterdir():
            with contextlib.suppress(OSError):
                status = path.stat()
                if path != run_path and status.st_uid == os.getuid():
                    times[path] = status.st_mtime
    return sorted(times, key=lambda path: -times[path])


def _checksum_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.reusable")


def _full_key(key: str) -> str:
    return digest([key, _code_key()])


@functools.cache
def _code_key() -> str:
    """The source itself, so that no change to it relies on someone raising a revision number."""
    return digest([versions(), _hashes(Path(linearard_dist.__file__).parent, ("**/*.py",))])


def _hashes(folder: Path, patterns: Sequence[str]) -> dict[str, str]:
    paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    return {str(path.relative_to(folder)): hash_file(path) for path in paths}
