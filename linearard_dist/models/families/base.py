"""What the decoder needs to know about an architecture."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor

from linearard_dist.errors import InputError


class Family(ABC):
    """A decoder layer in two halves, before and after attention, built from its transformers submodules.

    Weights must be reached by calling the module that owns them: that call is what makes ZeRO-3 gather them.
    """

    model_types: ClassVar[tuple[str, ...]]
    projections: ClassVar[tuple[str, ...]]  # names of the modules that produce Q, K and V
    mlp_tensors: ClassVar[int]  # tensors of the MLP's inner width that the backward pass keeps
    legacy_keys: ClassVar[dict[str, str]] = {}  # transformers 4's names for entries of `rope_parameters`

    def prepare(self, model: Any) -> None:  # noqa: B027
        """Swap in faster modules that hold the same parameters."""

    def scale_queries(self, layer: Any, factor: float, head_dim: int) -> None:
        """Change the layer's weights so that its Q is `factor` times as large."""
        raise InputError("rope.temperature: this family of models cannot take it: remove it")

    @abstractmethod
    def qkv(self, layer: Any, hidden: Tensor, head_dim: int) -> tuple[Tensor, Tensor, Tensor]:
        """[batch, T, width] -> Q, K and V before RoPE, each [batch, T, its heads, head_dim]."""

    @abstractmethod
    def finish(self, layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
        """The layer's output, from its input and the attention result, [batch, T, heads * head_dim]."""

    @abstractmethod
    def final_norm(self, model: Any, hidden: Tensor) -> Tensor: ...
