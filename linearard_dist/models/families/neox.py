"""GPT-NeoX (Pythia): one fused Q/K/V projection, and an MLP that may run beside attention."""

from typing import Any, ClassVar

from torch import Tensor

from linearard_dist.models.families.base import Family


class NeoX(Family):
    model_types = ("gpt_neox",)
    projections = ("query_key_value",)
    mlp_tensors = 1
    legacy_keys: ClassVar[dict[str, str]] = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}

    def scale_queries(self, layer: Any, factor: float, head_dim: int) -> None:
        for parameter in layer.attention.query_key_value.parameters():
            parameter.data.unflatten(0, (-1, 3, head_dim))[:, 0].mul_(factor)

    def qkv(self, layer: Any, hidden: Tensor, head_dim: int) -> tuple[Tensor, Tensor, Tensor]:
        fused = layer.attention.query_key_value(layer.input_layernorm(hidden))
        return fused.unflatten(-1, (-1, 3, head_dim)).unbind(-2)

    def finish(self, layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
        mixed = hidden + layer.attention.dense(attended)
        return mixed + layer.mlp(layer.post_attention_layernorm(hidden if layer.use_parallel_residual else mixed))

    def final_norm(self, model: Any, hidden: Tensor) -> Tensor:
        return model.base_model.final_layer_norm(hidden)
