"""Which weights are trained, and a teacher that shares the rest."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from linearard_dist.config.schema import Tune

HEAD_WEIGHT = "lm_head.weight"


def unfreeze(model: Any, projections: tuple[str, ...], tune: Tune) -> None:
    """Freeze everything but the model's own weights that `tune` trains."""
    for name, parameter in model.named_parameters():
        is_projection = name.split(".")[-2] in projections
        parameter.requires_grad_(tune.method == "full" or (tune.method == "qkv" and is_projection))


def lora_config(projections: tuple[str, ...], tune: Tune) -> Any:
    import peft

    return peft.LoraConfig(
        r=tune.rank,
        lora_alpha=tune.alpha or 2 * tune.rank,
        lora_dropout=tune.dropout,
        target_modules=list(projections),
        task_type="CAUSAL_LM",
    )


def add_lora(model: Any, projections: tuple[str, ...], tune: Tune) -> None:
    """Wrap the projections in place. Only the adapters' dropout is switched on."""
    import peft

    peft.inject_adapter_in_model(lora_config(projections, tune), model)
    for name, module in model.named_modules():
        module.training = "lora_dropout" in name


def weight_owners(*models: nn.Module) -> list[nn.Module]:
    """The modules that hold parameters themselves, each once."""
    return [module for module in nn.ModuleList(models).modules() if any(True for _ in module.parameters(False))]


def frozen_twin(model: nn.Module, whole_value: Callable[[nn.Parameter], Tensor]) -> Any:
    """A model that shares every frozen module with `model`, and has fixed copies of the trainable weights."""
    shared: dict[int, Any] = {id(p): nn.Parameter(whole_value(p), False) for p in model.parameters() if p.requires_grad}
    for module in weight_owners(model):
        if not any(parameter.requires_grad for parameter in module.parameters()):
            shared[id(module)] = module
    return copy.deepcopy(model, shared)


def trainable(model: Any) -> dict[str, nn.Parameter]:
    """By the names that checkpoints use: transformers' own, except for the head, whose name varies by version."""
    head = model.get_output_embeddings().weight
    untied = head is not model.get_input_embeddings().weight
    return {HEAD_WEIGHT if untied and p is head else name: p for name, p in model.named_parameters() if p.requires_grad}
