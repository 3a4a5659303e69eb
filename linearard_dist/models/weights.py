"""Verifies that a folder's weight files are readable and match its config.

transformers ignores some of these faults, and most of them when it loads into ZeRO-3 shards.
"""

import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from linearard_dist.errors import InputError, first_line

ADAPTER_CONFIG = "adapter_config.json"
# In the order in which transformers looks for them.
_ENTRIES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_UNREADABLE = (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError)


def stored_tensors(folder: Path) -> dict[str, Tensor]:
    """Return the tensors of the files that transformers will load, by name. They are memory-mapped, and not read.

    Raises:
        InputError: if a file is missing or damaged, or the folder also holds an adapter.
    """
    if (folder / ADAPTER_CONFIG).exists():
        raise InputError(
            f"model: {folder} holds an adapter beside its weights, which transformers would apply silently: "
            f"merge it into them, or move {ADAPTER_CONFIG} away"
        )
    entry = next((folder / name for name in _ENTRIES if (folder / name).exists()), None)
    if entry is None:
        raise InputError(f"model: {folder} has weights files, but none of {', '.join(_ENTRIES)}: download it again")
    return _read(entry)


def _read(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".json":
            shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            return {name: tensor for shard in shards for name, tensor in _read(path.with_name(shard)).items()}
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except InputError:
        raise
    except (OSError, *_UNREADABLE) as error:
        raise InputError(
            f"model: {path} is missing, cut short or only a Git LFS pointer ({first_line(error)}): download it again"
        ) from None


def verify_tensors(model: str, stored: dict[str, Tensor], meta_model: Any) -> None:
    """Raise InputError if the `stored` tensors are quantised or do not fit `meta_model`. Errors name `model`."""
    for name, tensor in stored.items():
        is_matrix = tensor.dim() > 1 and ("weight" in name or "proj" in name)  # old files hold masks too
        if is_matrix and not (tensor.is_floating_point() and tensor.itemsize > 1):
            raise InputError(
                f"model: {model} is quantised ({name} is {tensor.dtype}): "
                "train the unquantised model and quantise the result"
            )

    expected = meta_model.state_dict()
    config = meta_model.config.get_text_config()
    # Some checkpoints end with layers for multi-token prediction, which no forward pass runs.
    extra_layers = getattr(config, "num_nextn_predict_layers", None) or 0
    layers = getattr(config, "num_hidden_layers", 0) + extra_layers
    for name, tensor in stored.items():
        if name in expected:
            if tensor.shape != expected[name].shape:
                raise _mismatch(model, f"{name} is {list(tensor.shape)}, and not {list(expected[name].shape)}")
            continue
        layer = re.match(rf"{meta_model.base_model_prefix}\.layers\.(\d+)\.", name)
        in_known_module = f"{name.rpartition('.')[0]}.weight" in expected  # a bias, or a quantisation scale
        if in_known_module or (layer and int(layer[1]) >= layers):
            raise _mismatch(model, f"it has no place for {name}")

    # Files store experts one by one and the model holds them in stacks, so only the total sizes can be compared.
    stored_size = _expert_parameters(stored)
    expected_size = _expert_parameters(expected)
    if stored_size and expected_size and stored_size != expected_size and not extra_layers:
        raise _mismatch(model, f"its experts have {stored_size:,} parameters, and not {expected_size:,}")


def _expert_parameters(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.numel() for name, tensor in tensors.items() if ".experts." in name)


def _mismatch(model: str, how: str) -> InputError:
    return InputError(f"model: the weights of {model} do not match its config.json ({how}): restore the original files")


def find_head(model: str, stored: dict[str, Tensor], meta_model: Any) -> Tensor:
    """Return the stored output embedding, or the input embedding if that serves as both. Errors name `model`.

    It is found by its shape, since its name differs between families, and between versions of transformers.
    """
    embedding = meta_model.get_input_embeddings()
    (embedding_name,) = [name for name, module in meta_model.base_model.named_children() if module is embedding]
    outside_layers = {name: tensor for name, tensor in stored.items() if "layers." not in name}
    names = [name for name, tensor in outside_layers.items() if tensor.shape == embedding.weight.shape]
    heads = [name for name in names if not name.endswith(f"{embedding_name}.weight")]
    if not heads and meta_model.get_output_embeddings().weight is embedding.weight:
        heads = names
    if len(heads) != 1:
        raise _mismatch(model, f"they hold {len(heads)} output embeddings of shape {list(embedding.weight.shape)}")
    return stored[heads[0]]


def has_untied_head(stored: dict[str, Tensor], meta_model: Any) -> bool:
    """Return whether the files hold two different matrices, although the config ties the head to the embedding."""
    embedding = meta_model.get_input_embeddings().weight
    names = [name for name, weight in meta_model.named_parameters(remove_duplicate=False) if weight is embedding]
    copies = [stored[name] for name in names if name in stored]
    return len(copies) == 2 and not torch.equal(*copies)
