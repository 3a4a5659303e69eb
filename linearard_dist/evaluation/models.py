"""A model to evaluate, and the machine that it runs on."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from linearard_dist.config.schema import Recipe
from linearard_dist.hashing import digest
from linearard_dist.models import hub
from linearard_dist.models.fingerprint import weights_hash
from linearard_dist.models.spec import ModelSpec
from linearard_dist.parallel.device_groups import bytes_per_device
from linearard_dist.parallel.hardware import GIB, Hardware
from linearard_dist.planning.planner import USABLE_SHARE
from linearard_dist.runs.export_manifest import behaviour_hashes
from linearard_dist.runs.folder import RunFolder

_NOT_BEHAVIOUR = ("_name_or_path", "transformers_version", "dtype")


class Machine(NamedTuple):
    device_type: str
    placement: torch.device | str
    dtype: torch.dtype
    budget: float  # bytes on each device, for the model and its batches
    max_memory: dict[int, int] | None = None  # the GPUs that a `placement` by name may use, and the bytes of each

    @classmethod
    def of_ranks(cls, devices: Sequence[torch.device], dtype: torch.dtype, rank_budget: float) -> "Machine":
        """The memory of one or more ranks of a node. `devices` has the device of each."""
        first = devices[0]
        budget = bytes_per_device(devices, rank_budget)
        if len(set(devices)) == 1:
            return cls(first.type, first, dtype, budget)
        return cls(first.type, "balanced", dtype, budget, {device.index: int(budget) for device in devices})

    @classmethod
    def local(cls, gib: float | None = None, precision: str = "auto") -> "Machine":
        """A model that is too large for one GPU is spread over all. `precision` is a recipe's."""
        hardware = Hardware.of(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        usable = hardware.gib * USABLE_SHARE
        return cls(
            hardware.device_type,
            "auto" if hardware.device_type == "cuda" else "cpu",
            hardware.dtype(precision),
            min(gib or usable, usable) * GIB,
        )


@dataclass(frozen=True)
class EvaluatedModel:
    source: str
    config: Any = None  # in place of its own
    window: int | None = None  # the most tokens that it is shown at once: a teacher's native length
    trust_remote_code: bool = False
    student: ModelSpec | None = None  # whose temperature it takes, which no config states

    def read_config(self) -> Any:
        return self.config or hub.read_config(self.source, self.trust_remote_code)

    def load(self, dtype: torch.dtype, device: torch.device | str, max_memory: dict[int, int] | None = None) -> Any:
        config = self.read_config()
        model = hub.load_model(
            self.source, config, dtype, self.trust_remote_code, device_map=device, max_memory=max_memory
        )
        if self.student:
            self.student.fold_temperature(model)
        return model

    def behaviour_files(self) -> dict[str, str] | None:
        """The hashes of a local folder's config and tokenizer files, to which a verdict belongs as to the weights."""
        folder = Path(self.source).expanduser()
        return behaviour_hashes(folder) if folder.is_dir() else None

    def fingerprint(self) -> str:
        """Of the weights and the config that they are run under, wherever they lie."""
        config = json.loads(self.read_config().to_json_string(use_diff=False))
        behaviour = {key: value for key, value in config.items() if key not in _NOT_BEHAVIOUR}
        return digest([weights_hash(self.source), behaviour, self.window, self.student and self.student.temperature])


def models_of_run(recipe: Recipe, spec: ModelSpec, run: RunFolder) -> dict[str, EvaluatedModel]:
    """The "teacher" of the gates is always the original: the base model, or in a repair what that was made from."""
    trust = recipe.trust_remote_code
    original = EvaluatedModel(recipe.model, spec.base_config, spec.native_length, trust)
    if recipe.is_repair:
        original = EvaluatedModel(recipe.teacher_source, None, spec.native_length, trust)
    return {
        "teacher": original,
        "untrained": EvaluatedModel(recipe.model, spec.student_config, None, trust, spec),
        "trained": EvaluatedModel(str(run.model), None, None, trust),
    }
