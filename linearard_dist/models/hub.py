"""Reading a model's files, from a folder or the Hub, with errors that say what to do."""

import contextlib
import functools
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
import transformers
from tqdm import tqdm

from linearard_dist import progress
from linearard_dist.errors import InputError, first_line

TOKENIZER_FILES = ("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json")
COMPANION_FILES = (*TOKENIZER_FILES, "chat_template.*", "additional_chat_templates/*", "generation_config.json")
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")


@contextlib.contextmanager
def _explained(model: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.disable_progress_bars()
    try:
        yield
    except InputError:
        raise
    except (
        OSError,
        ValueError,
        KeyError,
        safetensors.SafetensorError,
        huggingface_hub.errors.StrictDataclassError,
    ) as error:
        if "trust_remote_code" in str(error):
            remedy = "It wants to run its own code: read that code, then set trust_remote_code=true"
        elif Path(model).is_dir():
            remedy = "It must be a whole Hugging Face model folder"
        else:
            remedy = "Check the name. If it is gated, accept its licence on the Hub and run `hf auth login`"
        raise InputError(f"model: cannot open {model} ({first_line(error)}). {remedy}") from None


def _opening(model: str, trust_remote_code: bool) -> dict[str, Any]:
    return {"revision": _revision(model), "trust_remote_code": trust_remote_code}


def read_config(model: str, trust_remote_code: bool = False) -> Any:
    if not Path(model).is_dir() and (Path(model).exists() or model.startswith((".", "/")) or model.count("/") > 1):
        raise InputError(f"model: {model} is not a folder (looked from {Path.cwd()}): give a model folder or a Hub id")
    with _explained(model):
        return transformers.AutoConfig.from_pretrained(model, **_opening(model, trust_remote_code))


@functools.cache
def _revision(model: str) -> str | None:
    """A process keeps to the commit of a Hub model that it met first, whatever is pushed meanwhile."""
    if Path(model).is_dir():
        return None
    return Path(huggingface_hub.hf_hub_download(model, "config.json")).parent.name


def _counting_into(phase: progress.Phase) -> type:
    class Counter(tqdm):
        """Stands in for the Hub's progress bars."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "mininterval": math.inf})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.unit == "B":
                phase.done, phase.total = max(phase.done, self.n / 2**20), (self.total or 0) / 2**20

    return Counter


@functools.cache
def _download(model: str, patterns: tuple[str, ...]) -> Path:
    with _explained(model), progress.phase(f"Downloading {model}", unit="MiB", quiet=True) as phase:
        options: dict[str, Any] = {"revision": _revision(model), "tqdm_class": _counting_into(phase)}
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=["config.json", *patterns], **options))


def local_folder(model: str, patterns: tuple[str, ...]) -> Path:
    """A folder that holds those of the model's files that match. A Hub model's are downloaded."""
    return Path(model) if Path(model).is_dir() else _download(model, patterns)


def load_tokenizer(model: str, trust_remote_code: bool = False) -> Any:
    """None if the model comes without one."""
    folder = local_folder(model, COMPANION_FILES)
    if not any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES):
        return None
    with _explained(model):
        return transformers.AutoTokenizer.from_pretrained(model, **_opening(model, trust_remote_code))


def load_model(model: str, config: Any, dtype: torch.dtype, trust_remote_code: bool = False, **options: Any) -> Any:
    """The model's weights under `config`, in evaluation mode."""
    weight_files(model)  # downloads with progress
    with _explained(model), progress.phase(f"Loading {model}", quiet=True):
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
            model, config=config, dtype=dtype, output_loading_info=True, **_opening(model, trust_remote_code), **options
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"model: {model} lacks {len(missing)} weights, such as {missing[0]}: download it again")
    return loaded


def weight_files(model: str) -> list[Path]:
    """A Hub model's are downloaded."""
    for pattern in _WEIGHT_FILES:
        if files := sorted(local_folder(model, (pattern,)).glob(pattern)):
            return files
    raise InputError(f"model: {model} has no weights ({' or '.join(_WEIGHT_FILES)}): give a Hugging Face format model")
