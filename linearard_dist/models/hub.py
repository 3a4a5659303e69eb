"""Reading a model's files, from a folder or the Hub, with errors that say what to do."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
import transformers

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


def read_config(model: str, trust_remote_code: bool = False) -> Any:
    if not Path(model).is_dir() and (Path(model).exists() or model.startswith((".", "/")) or model.count("/") > 1):
        raise InputError(f"model: {model} is not a folder (looked from {Path.cwd()}): give a model folder or a Hub id")
    with _explained(model):
        return transformers.AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)


def local_folder(model: str, patterns: tuple[str, ...]) -> Path:
    """A folder that holds those of the model's files that match. A Hub model's are downloaded."""
    if Path(model).is_dir():
        return Path(model)
    with _explained(model):
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=["config.json", *patterns]))


def load_tokenizer(model: str, trust_remote_code: bool = False) -> Any:
    """None if the model comes without one."""
    folder = local_folder(model, COMPANION_FILES)
    if not any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES):
        return None
    with _explained(model):
        return transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)


def load_model(model: str, config: Any, dtype: torch.dtype, trust_remote_code: bool = False, **options: Any) -> Any:
    """The model's weights under `config`, in evaluation mode."""
    with _explained(model):
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
            model, config=config, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True, **options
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
