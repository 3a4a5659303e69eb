"""Estimates the bytes that evaluation allocates, for the plan and for the evaluator's batches."""

import math
from typing import Any, NamedTuple

from linearard_dist.config.schema import Recipe
from linearard_dist.models.device_map import expected_device_share
from linearard_dist.models.spec import ModelSpec
from linearard_dist.ops.vocabulary import tile_rows

CHUNK_TOKENS = 4096  # tokens in one forward pass, where transformers builds an attention mask


class TokenBytes(NamedTuple):
    """The bytes that each token of a sequence takes."""

    cache: int  # in the KV cache
    working: int  # while one layer runs
    branch: int  # a copy of the cache, and one layer's keys and values spread over all heads

    @classmethod
    def from_config(cls, config: Any, itemsize: int) -> "TokenBytes":
        """Estimate them for a transformers config, and a dtype of `itemsize` bytes."""
        config = config.get_text_config()
        width = config.hidden_size
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or width // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        cache = 2 * config.num_hidden_layers * kv_heads * head_dim * itemsize
        builds_mask = getattr(config, "sliding_window", None) or itemsize > 2
        mask = CHUNK_TOKENS * (1 + itemsize) if builds_mask else 0
        return cls(cache=cache, working=24 * width * itemsize + mask, branch=cache + 4 * heads * head_dim * itemsize)

    def on_device(self, share: float) -> "TokenBytes":
        """Return them for a device that holds this share of the layers. A layer's working memory is not divided."""
        cache = math.ceil(self.cache * share)
        return TokenBytes(cache=cache, working=self.working, branch=self.branch - self.cache + cache)


def evaluation_bytes(recipe: Recipe, spec: ModelSpec, device_type: str, itemsize: int, devices: int = 1) -> int:
    """Return the least that a device needs for any of a run's models, and one sequence. Batches use what is left over.

    Args:
        recipe: gives the lengths, and says whether the original is a model of its own.
        spec: that of the recipe.
        device_type: "cuda" or "cpu".
        itemsize: the bytes of one weight.
        devices: how many the model's layers are spread over. The result is for the fullest one.
    """
    settings = recipe.eval
    length = max(
        *settings.lengths_for(spec.target_length, device_type),
        spec.target_length if settings.reaches(spec.target_length, device_type) or settings.task_files else 0,
        spec.native_length // 2 if settings.qa else 0,
    )
    needed = _model_bytes(spec, length, device_type, itemsize, devices)
    if not recipe.is_repair:
        return needed
    return max(needed, _model_bytes(spec.teacher, min(length, spec.native_length), device_type, itemsize, devices))


def _model_bytes(spec: ModelSpec, length: int, device_type: str, itemsize: int, devices: int) -> int:
    share = expected_device_share(spec, devices)
    token = TokenBytes.from_config(spec.student_config, itemsize).on_device(share)
    weights = math.ceil(spec.parameters * itemsize * share)
    logits = min(length, tile_rows(spec.vocab_size, device_type)) * spec.vocab_size * (itemsize + 8)
    return weights + length * (token.cache + max(token.working, token.branch)) + logits
