"""Imports the large libraries with the garbage collector off, which saves a third of the time."""

import contextlib
import gc
from collections.abc import Iterator

from linearard_dist import progress


@contextlib.contextmanager
def loading_libraries() -> Iterator[None]:
    """Put the imports in this block. Only for a process that runs no code of the user's.

    What they create is frozen. Otherwise every later collection would walk through it, and in a forked rank copy it.
    """
    gc.disable()
    try:
        with progress.phase("Loading libraries", quiet=True):
            yield
    finally:
        gc.freeze()
        gc.enable()
