"""Hashes that tell one model from another."""

import functools
import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from linearard_dist import progress
from linearard_dist.models import hub

VERSION = 2
_SAYS_NOTHING = ("transformers_version", "_name_or_path")  # keys of a config that change whenever it is saved
_PROBE_BYTES = 1 << 20
_known: dict[tuple[int, ...], str] = {}


def _state(path: Path) -> tuple[int, ...]:
    """What the file system changes with any write."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read_hash(path: Path, phase: progress.Phase) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    phase.advance()
    return digest


def file_hashes(paths: list[Path]) -> dict[str, str]:
    """Each file's SHA-256, by name. A process reads a file once while it is unchanged, and never one in the Hub's
    cache, where a large file is a link to its hash."""
    states = {path: _state(path) for path in paths}
    for path in paths:
        if path.is_symlink() and (blob := re.search(r"/blobs/([0-9a-f]{64})$", str(path.readlink()))):
            _known[states[path]] = blob[1]
    if unread := [path for path in paths if states[path] not in _known]:
        with progress.phase(f"Hashing {paths[0].parent}", len(unread), "files") as phase, ThreadPoolExecutor(8) as pool:
            hashes = pool.map(functools.partial(_read_hash, phase=phase), unread)
            _known.update(zip(map(states.__getitem__, unread), hashes, strict=True))
    return {path.name: _known[states[path]] for path in paths}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def weights_hash(model: str) -> str:
    """Covers every byte of the weights of a folder or a Hub model."""
    return digest(file_hashes(hub.weight_files(model)))


def fingerprint(model: str, version: int = VERSION) -> str:
    """Covers the weights and the config, wherever the model lies. Version 1 only sampled them."""
    if version == 1:
        return _sampled(model)
    config = json.loads((hub.local_folder(model, ()) / "config.json").read_bytes())
    return digest([weights_hash(model), {key: value for key, value in config.items() if key not in _SAYS_NOTHING}])


def _sampled(model: str) -> str:
    config = hub.read_config(model)
    sampled = hashlib.sha256(json.dumps([config.rope_parameters["rope_theta"], config.num_hidden_layers]).encode())
    for path in hub.weight_files(model):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sixteenth in range(17):
                file.seek(max(size - _PROBE_BYTES, 0) * sixteenth // 16)
                sampled.update(file.read(_PROBE_BYTES))
    return sampled.hexdigest()
