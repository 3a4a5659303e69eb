"""Export a checkpoint as a Hugging Face folder: a merged model, or a peft adapter with its scaled config."""

import dataclasses
from pathlib import Path

import huggingface_hub
import safetensors
import safetensors.torch
import torch

from linearard_dist import progress
from linearard_dist.config.schema import Recipe
from linearard_dist.errors import InputError, JobError, first_line, suggest
from linearard_dist.models import adapters, hub, multimodal, tuning
from linearard_dist.models.spec import ModelSpec, read_student_spec
from linearard_dist.runs import atomic, auxiliary_files, checkpoints, export_manifest
from linearard_dist.runs.adapter_config import config_for_adapter
from linearard_dist.runs.base_model import check_base
from linearard_dist.runs.checkpoints import Checkpoint
from linearard_dist.runs.folder import RunFolder, local_path
from linearard_dist.runs.merge import merged_model
from linearard_dist.runs.model_card import write_card

DTYPES = ("bfloat16", "float16", "float32")


def export_run(
    run: RunFolder,
    step: int | None,
    output: Path | None,
    adapter: bool,
    base: str | None,
    dtype_name: str | None = None,
) -> Path:
    """Export one of a run's checkpoints, as `linearard export` does.

    Args:
        run: The run folder.
        step: The checkpoint's step, or None for the latest valid one.
        output: A new or empty folder, or None for model-step-N or adapter-step-N in the run.
        adapter: Write the LoRA adapter, and not the merged model.
        base: Where the base model is now, if it has moved.
        dtype_name: One of `DTYPES`, or None for the run's default.

    Returns:
        The folder that was written.
    """
    recipe = run.read_recipe()
    if dtype_name not in (None, *DTYPES):
        raise InputError(f"--dtype: unknown type '{dtype_name}': {suggest(str(dtype_name), DTYPES)}")
    if base:
        recipe = recipe.model_copy(update={"model": str(Path(base).expanduser())})
    if adapter and recipe.tune.method != "lora":
        raise InputError(f"--adapter: the run used tune.method={recipe.tune.method}, not lora: export the whole model")
    checkpoint = _find_checkpoint(run, step)
    kind = "adapter" if adapter else "model"
    output = local_path(output or run.path / f"{kind}-step-{checkpoint.step}")
    check_base(run, recipe.model)
    dtype = getattr(torch, dtype_name) if dtype_name else default_dtype(run, recipe.model)
    if adapter and hub.is_multimodal(recipe.model):
        raise InputError("--adapter: the base is a multimodal model: export the whole model")
    if adapter and adapters.base_of(recipe.model):
        raise InputError("--adapter: the base is itself an adapter, which this one would lack: export the whole model")
    if adapter:
        export_adapter(recipe, checkpoint, output, dtype)
    else:
        export_model(recipe, checkpoint, output, dtype)
    return output


def default_dtype(run: RunFolder, model: str) -> torch.dtype:
    """Return the type of a run's exports: that of its base `model`, unless run.json names another."""
    name = run.read_manifest()["export_dtype"]
    return getattr(torch, name) if name else hub.stored_dtype(model)


def _find_checkpoint(run: RunFolder, step: int | None) -> Checkpoint:
    saved = checkpoints.saved(run)
    if step is not None and run.checkpoint(step) not in saved:
        names = ", ".join(path.name for path in saved) or "none"
        raise InputError(f"--step: no checkpoint at step {step}. There are: {names}")
    found = checkpoints.latest(run) if step is None else checkpoints.verified(run, run.checkpoint(step))
    if not isinstance(found, Checkpoint):
        problem = found or "none found"
        raise InputError(f"{run.checkpoints}: no valid checkpoint ({problem}): train, or pick another")
    return found


def export_model(recipe: Recipe, checkpoint: Checkpoint, output: Path, dtype: torch.dtype) -> None:
    """Write the merged model to `output`, which must be a new or empty folder."""
    with progress.phase(f"Exporting to {output}"), atomic.new_folder(output) as staging:
        model = merged_model(recipe, checkpoint, dtype)
        _check_finite(dict(model.named_parameters()), checkpoint)
        try:
            if hub.is_multimodal(recipe.model):
                tensors = multimodal.with_decoder(hub.stored_tensors(recipe.model), model)
                huggingface_hub.save_torch_state_dict(tensors, staging, metadata={"format": "pt"})
                model.config.save_pretrained(staging)
            else:
                model.save_pretrained(staging)
        except safetensors.SafetensorError as error:
            raise OSError(first_line(error)) from None
        check_base(checkpoint.run, recipe.model)  # it may have been replaced while it was read
        _write_metadata(staging, recipe, read_student_spec(recipe), checkpoint, dtype)


def export_adapter(recipe: Recipe, checkpoint: Checkpoint, output: Path, dtype: torch.dtype) -> None:
    """Write a peft adapter to `output`, with the config.json that the base model must be loaded with."""
    spec = read_student_spec(recipe)
    spec = dataclasses.replace(spec, student_config=config_for_adapter(spec), temperature=1)
    lora_config = tuning.lora_config(spec.projections, recipe.tune)
    lora_config.base_model_name_or_path = hub.repository(recipe.model)
    lora_config.inference_mode = True
    tensors = {_peft_name(name): checkpoint.tensor("weight", name) for name in checkpoint.weight_names()}
    _check_finite(tensors, checkpoint)
    with atomic.new_folder(output) as staging:
        lora_config.save_pretrained(str(staging))
        (staging / "adapter_model.safetensors").write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
        spec.student_config.save_pretrained(staging)
        _write_metadata(staging, recipe, spec, checkpoint, dtype)


def _peft_name(name: str) -> str:
    """Return the name under which peft saves a LoRA parameter."""
    return "base_model.model." + name.replace(".default.", ".")


def _check_finite(weights: dict[str, torch.Tensor], checkpoint: Checkpoint) -> None:
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise JobError(
                f"{name} is not finite at step {checkpoint.step}, so nothing is exported. "
                "Export an earlier step, or try a lower lr in a new output"
            )


def _write_metadata(folder: Path, recipe: Recipe, spec: ModelSpec, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
    """Add the tokenizer and the other auxiliary files, the model card, and last the export manifest."""
    auxiliary_files.write(folder, recipe.model, spec, dtype)
    write_card(folder, recipe, spec, checkpoint.step)
    export_manifest.write(folder, checkpoint.step, checkpoint.checksum, checkpoint.manifest["fingerprints"])
