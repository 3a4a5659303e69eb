"""Nothing in the working folder is imported by accident: a user's tokenize.py is not the standard library's."""

import os
import sys

_HOME = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))  # noqa: PTH120  (pathlib would be an import)


def safe_path() -> list[str]:
    """`sys.path` without the working folder, unless this package lies there."""
    here = os.path.realpath(".")
    return [entry for entry in map(os.path.realpath, sys.path) if entry != here or entry == _HOME]
