"""Hashes that tell one model from another."""

import hashlib
import json

from linearard_dist.hashing import digest, file_hashes
from linearard_dist.models import hub

VERSION = 2
_SAYS_NOTHING = ("transformers_version", "_name_or_path")  # keys of a config that change whenever it is saved
_PROBE_BYTES = 1 << 20


def weights_hash(model: str) -> str:
    """Covers every byte of the weights of a folder or a Hub model."""
    paths = hub.weight_files(model)
    return digest(dict(zip((path.name for path in paths), file_hashes(paths), strict=True)))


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
