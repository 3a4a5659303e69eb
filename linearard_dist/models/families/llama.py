"""Llama, and the architectures that share its layer: Mistral, Qwen2 and Qwen3."""

from typing import Any

from torch import Tensor, nn

from linearard_dist.models.families.base import Family
from linearard_dist.ops.elementwise import swiglu


class Llama(Family):
    model_types = ("llama", "mistral", "qwen2", "qwen3")
    projections = ("q_proj", "k_proj", "v_proj")
    mlp_tensors = 2

    def prepare(self, model: Any) -> None:
        # PyTorch's RMSNorm is one kernel and keeps no fp32 copy of its input.
        for name, norm in list(model.named_modules()):
            if hasattr(norm, "variance_epsilon"):
                width = model.config.head_dim if name.endswith(("q_norm", "k_norm")) else model.config.hidden_size
                fused = nn.RMSNorm(width, norm.variance_epsilon, device="meta")
                fused.weight = norm.weight
                model.set_submodule(name, fused)

    def scale_queries(self, layer: Any, factor: float, head_dim: int) -> None:
        for parameter in getattr(layer.self_attn, "q_norm", layer.self_attn.q_proj).parameters():
            parameter.data.mul_(factor)

    def qkv(self, layer: Any, hidden: Tensor, head_dim: int) -> tuple[Tensor, Tensor, Tensor]:
        attention, normed = layer.self_attn, layer.input_layernorm(hidden)
        q, k, v = (getattr(attention, name)(normed).unflatten(-1, (-1, head_dim)) for name in self.projections)
        if hasattr(attention, "q_norm"):
            q, k = attention.q_norm(q), attention.k_norm(k)
        return q, k, v

    def finish(self, layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = hidden + layer.self_attn.o_proj(attended)
        mlp, normed = layer.mlp, layer.post_attention_layernorm(hidden)
        if mlp.config.hidden_act != "silu":
            return hidden + mlp(normed)
        return hidden + mlp.down_proj(swiglu(mlp.gate_proj(normed), mlp.up_proj(normed)))

    def final_norm(self, model: Any, hidden: Tensor) -> Tensor:
        return model.base_model.norm(hidden)
