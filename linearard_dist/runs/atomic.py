"""Atomic writes of files and folders: write under a temporary name, fsync, then rename.

A failed write raises a JobError that names the file.
"""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from linearard_dist import progress
from linearard_dist.errors import InputError, JobError

SYNC_BYTES = 1 << 26
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
WRITE_ERRNOS = (*_DISK_FULL, errno.EROFS, errno.EACCES, errno.EPERM)
_MOVED_LAST = "config.json"  # because whatever loads a model folder opens it first


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError inside the block into a JobError that says that `path` cannot be written."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error)
        if error.errno in _DISK_FULL:
            cause = f"the disk is full ({cause})"
        raise JobError(
            f"cannot write {path}: {cause}. Checkpoints are intact: fix that, and run the same command again"
        ) from None


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def set_aside(path: Path, name: str) -> Path:
    """Rename `path` to `name`, or to name-2, name-3 and so on if that is taken. Returns the new path."""
    target = path.with_name(name)
    number = 1
    with writing(path.parent):
        while target.exists():
            number += 1
            target = path.with_name(f"{name}-{number}")
        return path.rename(target)


@contextlib.contextmanager
def _cleaned_up(staging: Path) -> Iterator[None]:
    """Delete `staging` before the block, in case a crash left it behind, and after it."""
    remove(staging)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            remove(staging)


def _fsync_tree(staging: Path) -> None:
    """Flush a file or a folder to disk. Some libraries write files that only their owner can read, so each file in a
    folder also gets the mode that the umask allows."""
    if paths := list(staging.rglob("*")):
        umask_mode = staging.stat().st_mode & 0o666
        with progress.phase("Writing to disk", len(paths), "files", quiet=True) as phase:
            for path in phase.track(paths):
                if path.is_file() and path.stat().st_mode & 0o666 != umask_mode:
                    path.chmod(umask_mode)
                _fsync(path)
    _fsync(staging)


def temporary_path(path: Path) -> Path:
    """Return the hidden path under which `path` is written until it is complete."""
    return path.with_name(f".{path.name}.partial")


def write_in_chunks(path: Path, content: Sequence[memoryview]) -> None:
    """Write and fsync a chunk at a time, so that a slow disk shows as progress and not as a stall. Not atomic."""
    chunks = [part[start : start + SYNC_BYTES] for part in content for start in range(0, len(part), SYNC_BYTES)]
    with (
        progress.phase(f"Writing {path.name}", sum(map(len, content)) / 2**20, "MiB", quiet=True) as phase,
        path.open("wb") as file,
    ):
        for chunk in chunks:
            written = file.write(chunk)
            phase.advance(written / 2**20)
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a new folder. If the block succeeds, it is flushed and renamed to `path`."""
    staging = temporary_path(path)
    with writing(path), _cleaned_up(staging):
        path.parent.mkdir(parents=True, exist_ok=True)
        yield staging
        _fsync_tree(staging)
        staging.replace(path)
        _fsync(path.parent)


@contextlib.contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, whose content becomes that of `folder` if the block succeeds.

    An existing `folder` may be a mount point or someone's working folder, so it is filled and not replaced.

    Raises:
        InputError: If `folder` is neither new nor empty, or another process is writing it.
    """
    folder = folder.resolve()
    fill_existing = folder.is_dir()
    parent = folder if fill_existing else folder.parent
    staging = parent / f".{folder.name}.partial"
    lock = parent / f".{folder.name}.lock"

    def check_empty() -> None:
        if folder.exists() and (not folder.is_dir() or set(folder.iterdir()) - {staging, lock}):
            raise InputError(f"--output: {folder} exists: remove it, or choose another folder")

    check_empty()
    with writing(folder), contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(lock, timeout=0))
        except filelock.Timeout:
            raise InputError(f"--output: another export is writing to {folder}: choose another folder") from None
        stack.callback(lock.unlink, missing_ok=True)
        check_empty()
        stack.enter_context(_cleaned_up(staging))
        staging.mkdir()
        yield staging
        _fsync_tree(staging)
        if fill_existing:
            for path in sorted(staging.iterdir(), key=lambda path: path.name == _MOVED_LAST):
                path.rename(folder / path.name)
        else:
            staging.rename(folder)
        _fsync(parent)


def write_text(path: Path, text: str) -> None:
    """Write or replace a UTF-8 file atomically."""
    with replacing(path) as staging:
        staging.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write or replace a JSON file atomically."""
    write_text(path, json.dumps(value, indent=1) + "\n")
