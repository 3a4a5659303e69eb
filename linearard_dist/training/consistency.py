"""Before training, check that all processes of a job have the same kind of device, versions, recipe and model."""

from pathlib import Path
from typing import Any

import linearard_dist
from linearard_dist.errors import InputError
from linearard_dist.extend.request import Request
from linearard_dist.hashing import digest, hash_file
from linearard_dist.models.fingerprint import fingerprint
from linearard_dist.parallel.agreement import check_same_settings
from linearard_dist.parallel.groups import RankInfo
from linearard_dist.parallel.peers import Peers
from linearard_dist.runs.folder import versions
from linearard_dist.runs.identity import dotted

SHARED_LIBRARIES = ("linearard_dist", "torch", "transformers", "deepspeed", "peft")
MODEL_KEYS = {"model", "teacher"}  # of the recipe. They are compared by content, and not by path


def check_consistency(request: Request, peers: Peers, infos: list[RankInfo]) -> None:
    """Raise InputError, naming the process, if one differs. Every process calls it, before ranks are assigned."""
    if len(infos) == 1:
        return
    names = [f"process {process} on {info.host}" for process, info in enumerate(infos)]
    own_settings = _settings(request, peers.launch.device.type)
    models = request.model_dump(include=MODEL_KEYS, exclude_none=True)
    own_locations = {key: _model_location(model, peers.launch.host) for key, model in models.items()}
    gathered = peers.all_gather("settings", (own_settings, own_locations), "to send its settings")
    check_same_settings({name: settings for name, (settings, _) in zip(names, gathered, strict=True)})
    for key, model in models.items():
        _check_copies(key, model, [locations[key] for _, locations in gathered], peers, names)


def _check_copies(key: str, model: str, locations: list[str], peers: Peers, names: list[str]) -> None:
    """Compare the copies of the model under the recipe's `key`, given where each process has it."""
    if len(set(locations)) == 1:
        return
    own_hash = None
    if locations.index(locations[peers.rank]) == peers.rank:  # only the first process at each location hashes that copy
        own_hash = _model_hash(key, model, names[peers.rank])
    hashes = zip(names, peers.all_gather(key, own_hash, f"to hash its copy of the {key}"), strict=True)
    check_same_settings({name: {f"the {key}'s weights or config": value} for name, value in hashes if value})


def _settings(request: Request, device_type: str) -> dict[str, Any]:
    """Each key completes "differs in" in the error message."""
    installed = versions()
    source_files = sorted(Path(linearard_dist.__file__).parent.rglob("*.py"))
    recipe_keys = dotted(request.model_dump(mode="json", exclude=MODEL_KEYS, exclude_defaults=True))
    return {
        "its kind of device": device_type,
        **{f"the version of {name}": installed.get(name) for name in SHARED_LIBRARIES},
        "the source of linearard_dist": digest([hash_file(path) for path in source_files])[:12],
        "whether it has a separate teacher": bool(request.teacher),
        **{f"the recipe's {key}": value for key, value in recipe_keys.items()},
    }


def _model_location(model: str, host: str) -> str:
    if Path(model).is_dir():
        return f"{host}:{Path(model).resolve()}"
    return f"{host}:{model}"


def _model_hash(key: str, model: str, process_name: str) -> str:
    try:
        return fingerprint(model)[:12]
    except (InputError, FileNotFoundError) as error:
        raise InputError(f"{process_name} cannot read the {key}: {error}") from None
