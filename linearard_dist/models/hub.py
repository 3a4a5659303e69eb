"""Loads a model's config, tokenizer and weights, with errors that say what to do.

Throughout, `model` is a local folder or a Hugging Face Hub id, which may end in `@revision`. An adapter's
folder stands for its base with the adapter merged in, and a multimodal model for its decoder.
"""

import collections
import contextlib
import copy
import errno
import functools
import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
import yaml
from tqdm import tqdm

from linearard_dist import progress
from linearard_dist.errors import InputError, JobError, first_line
from linearard_dist.models import adapters, multimodal, weights

TOKENIZER_FILES = (
    "tokenizer*", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken.json", "special_tokens_map.json",
    "added_tokens.json",
)  # fmt: skip
AUXILIARY_FILES = (*TOKENIZER_FILES, "chat_template.*", "additional_chat_templates/*", "generation_config.json")
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_DOWNLOADED_WITH_WEIGHTS = ("*.index.json", weights.ADAPTER_CONFIG)


def read_config(model: str, trust_remote_code: bool = False) -> Any:
    """Return the model's transformers config, or raise InputError."""
    path = Path(model)
    looks_like_path = path.exists() or model.startswith((".", "/")) or repository(model).count("/") > 1
    if looks_like_path and not path.is_dir():
        raise InputError(f"model: {model} is not a folder (looked from {Path.cwd()}): give a model folder or a Hub id")
    if base := adapters.base_of(model):
        return read_config(base, trust_remote_code)
    with _translate_errors(model):
        config = transformers.AutoConfig.from_pretrained(
            repository(model), revision=_revision(model), trust_remote_code=trust_remote_code
        )
    return multimodal.decoder_config(config)


def is_multimodal(model: str) -> bool:
    """Return whether the files of `model` hold more than the decoder that `read_config` describes."""
    return json.loads((local_folder(model, ()) / "config.json").read_bytes()).get("model_type") in multimodal.SUPPORTED


def load_tokenizer(model: str, trust_remote_code: bool = False) -> Any:
    """Return the model's tokenizer, or None if it has no tokenizer files.

    Its `generation_stops` are the tokens at which the model's configs end a text.
    """
    folder = local_folder(model, AUXILIARY_FILES)
    if not any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES):
        return None
    with _translate_errors(model, "the tokenizer of "):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder if adapters.base_of(model) else repository(model),
            revision=_revision(model),
            trust_remote_code=trust_remote_code,
        )
    # Without its vocabulary file, transformers builds a tokenizer that has only special tokens.
    ordinary_tokens = tokenizer.get_vocab().keys() - {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens}
    if len(ordinary_tokens) < 2:
        raise InputError(
            f"model: the tokenizer of {model} has no vocabulary: add its tokenizer.json or tokenizer.model"
        )
    with _translate_errors(model):
        tokenizer.generation_stops = [token for token in _stop_ids(folder) if token < len(tokenizer)]
    if tokenizer.eos_token_id is None and tokenizer.generation_stops:
        tokenizer.eos_token_id = tokenizer.generation_stops[0]
    return tokenizer


def _stop_ids(folder: Path) -> list[int]:
    for name in ("generation_config.json", "config.json"):
        ids = json.loads((folder / name).read_bytes()).get("eos_token_id") if (folder / name).exists() else None
        if ids is not None:
            return ids if isinstance(ids, list) else [ids]
    return []


def meta_model(model: str, config: Any, trust_remote_code: bool = False) -> Any:
    """Build the causal LM of `config` on the meta device, where weights have shapes and no values."""
    with _translate_errors(model), torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def load_model(
    model: str,
    config: Any,
    dtype: torch.dtype,
    trust_remote_code: bool = False,
    context: contextlib.AbstractContextManager[None] | None = None,
    **options: Any,
) -> Any:
    """Verify the model's weight files, and load them as a causal LM in evaluation mode.

    Args:
        config: used in place of the stored one, for instance with another RoPE scaling. It is not changed.
        context: entered around `from_pretrained` only, and not around the verification.
        **options: passed to `from_pretrained`.

    Raises:
        InputError: if the files are damaged or do not match the config.
    """
    config = copy.deepcopy(config)
    stored = stored_tensors(model)
    if is_multimodal(model):
        stored = multimodal.decoder_tensors(stored)
        options["key_mapping"] = multimodal.KEY_MAPPING
    source = local_folder(model, AUXILIARY_FILES) if adapters.base_of(model) else repository(model)
    if not getattr(config, "quantization_config", None):  # transformers unpacks a quantised model, for an evaluation
        expected = meta_model(model, config, trust_remote_code)
        weights.verify_tensors(model, stored, expected)
        if weights.has_untied_head(stored, expected):
            config.tie_word_embeddings = False
    del stored
    with _translate_errors(model), progress.phase(f"Loading {model}", quiet=True), context or contextlib.nullcontext():
        loaded, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            revision=_revision(model),
            trust_remote_code=trust_remote_code,
            **options,
        )
    if missing := sorted(loading_info["missing_keys"]):
        raise InputError(f"model: {model} lacks {len(missing)} weights, such as {missing[0]}: download it again")
    return loaded


def stored_tensors(model: str) -> dict[str, torch.Tensor]:
    """Return all tensors in the model's files, memory-mapped, by their names there."""
    return weights.stored_tensors(weight_files(model)[0].parent)


def load_head(model: str, config: Any, trust_remote_code: bool = False) -> torch.Tensor:
    """Return the weight of the model's output embedding, [vocabulary, width], memory-mapped. No other is read."""
    stored = stored_tensors(model)
    if is_multimodal(model):
        stored = multimodal.decoder_tensors(stored)
    return weights.find_head(model, stored, meta_model(model, config, trust_remote_code))


def stored_dtype(model: str) -> torch.dtype:
    """Return the type in which most of the model's weights are stored. Its config may say otherwise."""
    sizes = collections.Counter[torch.dtype]()
    for tensor in stored_tensors(model).values():
        sizes[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    return sizes.most_common(1)[0][0]


def has_only_config(model: str) -> bool:
    """Return whether `model` is a folder that holds nothing but a config.json."""
    return [path.name for path in Path(model).glob("*")] == ["config.json"]


def weight_files(model: str) -> list[Path]:
    """Return the model's weight files, safetensors if it has them. A Hub model's are downloaded first."""
    if base := adapters.base_of(model):
        if is_multimodal(base):
            raise InputError(f"model: {model} is an adapter of a multimodal model: merge it, and give the result")
        merged = adapters.folder_with_weights(
            Path(model), local_folder(base, ()), lambda: load_model(base, read_config(base), stored_dtype(base))
        )
        return weight_files(str(merged))
    for pattern in _WEIGHT_FILES:
        folder = local_folder(model, (pattern, *_DOWNLOADED_WITH_WEIGHTS))
        if files := sorted(folder.glob(pattern)):
            return files
    raise InputError(
        f"model: {model} has no weights ({' or '.join(_WEIGHT_FILES)}): give a Hugging Face format model, "
        "and not an adapter or a quantised file such as GGUF"
    )


def repository(model: str) -> str:
    """Return a Hub id without its revision, or a folder as it is."""
    return model if Path(model).is_dir() else model.partition("@")[0]


def card_data(model: str) -> dict[str, Any]:
    """Return the metadata of the model's own card, such as its licence. Empty if there is none that can be read."""
    with contextlib.suppress(JobError, OSError, ValueError, yaml.YAMLError):
        return huggingface_hub.metadata_load(local_folder(model, ("README.md",)) / "README.md") or {}
    return {}


def local_folder(model: str, patterns: tuple[str, ...]) -> Path:
    """Return a folder with the model's config and its files that match `patterns`, downloading them if needed."""
    if base := adapters.base_of(model):
        return adapters.folder_with_files(Path(model), local_folder(base, patterns), patterns)
    return Path(model) if Path(model).is_dir() else _download(model, patterns)


@functools.cache
def _revision(model: str) -> str | None:
    """Return a Hub model's commit. It is cached, so a process keeps using one commit whatever is pushed meanwhile."""
    if Path(model).is_dir():
        return None
    name, _, revision = model.partition("@")
    return Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision or None)).parent.name


@functools.cache
def _download(model: str, patterns: tuple[str, ...]) -> Path:
    with _translate_errors(model):
        revision = _revision(model)
    with (
        _translate_errors(model, downloading=True),
        progress.phase(f"Downloading {model}", unit="MiB", quiet=True) as phase,
    ):
        download = functools.partial(
            huggingface_hub.snapshot_download,
            repository(model),
            revision=revision,
            allow_patterns=["config.json", *patterns],
            # The Hub's `*` matches slashes too, and so would fetch the likes of original/tokenizer.model.
            ignore_patterns=[f"*/{pattern}" for pattern in patterns],
        )
        try:
            folder = download(tqdm_class=_progress_bar_class(phase), local_files_only=huggingface_hub.is_offline_mode())
        except huggingface_hub.errors.LocalEntryNotFoundError:
            folder = download(local_files_only=True)  # whose error names the missing files
    return Path(folder)


def _progress_bar_class(phase: progress.Phase) -> type[tqdm]:
    class SilentBar(tqdm):
        """Replaces the Hub's progress bars, and reports the downloaded bytes to `phase`."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "mininterval": math.inf})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.unit == "B":
                phase.done = max(phase.done, self.n / 2**20)
                phase.total = (self.total or 0) / 2**20

    return SilentBar


@contextlib.contextmanager
def _translate_errors(model: str, part: str = "", downloading: bool = False) -> Iterator[None]:
    """Turn errors into ones that name a remedy. The libraries and remote code raise all kinds on an unusable file."""
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.disable_progress_bars()
    try:
        yield
    except (JobError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, RuntimeError) and not downloading:  # caused by a device or a peer, and not by the files
            raise
        raise _user_error(model, part, downloading, error) from None


def _user_error(model: str, part: str, downloading: bool, error: Exception) -> JobError:
    errors = huggingface_hub.errors
    reason = first_line(error)
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        cache = huggingface_hub.constants.HF_HOME
        return JobError(f"no room for the files of {model} in {cache} ({reason}): free some, or set HF_HOME")
    if downloading and isinstance(error, errors.LocalEntryNotFoundError) and huggingface_hub.is_offline_mode():
        reason = " ".join(str(error).split())
        remedy = f"On a machine with a connection, run `hf download {repository(model)}` with the same HF_HOME"
    elif isinstance(error, errors.RevisionNotFoundError):
        remedy = "Check the branch, tag or commit after the @"
    elif "trust_remote_code" in str(error):
        remedy = "It wants to run its own code: read that code, then set trust_remote_code=true"
    elif isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)):
        remedy = "Check the name. If it is gated, accept its licence on the Hub and run `hf auth login`"
    elif isinstance(error, errors.RemoteEntryNotFoundError):
        remedy = "If it is an adapter, download it and give its folder"
    elif isinstance(error, errors.LocalEntryNotFoundError) and not downloading:
        remedy = "It is not a folder and is not in the cache, and the Hub is out of reach: check the connection"
    elif downloading or (isinstance(error, errors.HfHubHTTPError) and not isinstance(error, errors.EntryNotFoundError)):
        return JobError(f"the download of {model} failed ({reason}): run the command again to resume it")
    elif isinstance(error, ImportError):
        remedy = "Install the package that it needs"
    else:
        remedy = "It must be a complete Hugging Face model folder"
    return InputError(f"model: cannot open {part}{model} ({reason}). {remedy}")
