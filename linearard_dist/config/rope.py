"""The recipe's `rope` section: how the model's rotary embedding is scaled."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from linearard_dist.config.values import Count, Positive, Section, one_of

# The keys that belong to each type of scaling. They mean what they mean in transformers.
ROPE_KEYS = {
    "linear": (),
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "dynamic": (),
    "longrope": ("attention_factor", "short_factor", "long_factor"),
    "base": ("rope_theta",),
}
KEEP = "keep"  # the type that adds no scaling: the model has its own already
MAX_FACTOR = 65536

RopeType = Annotated[str, one_of(*ROPE_KEYS, KEEP)]
Factor = Annotated[float, Field(ge=1, le=MAX_FACTOR)]
Temperature = Annotated[float, Field(ge=0.1, le=10)]


class RopeKeys(Section):
    """Every key of `rope`, each of them optional."""

    type: RopeType | None = None
    """The kind of scaling. `base` raises the base frequency, and `keep` leaves the config as it is."""
    factor: Factor | None = None
    """How far the scaling stretches the native length. It may reach beyond the target."""
    native_length: Count | None = None
    """The length that the base model was trained at, where its config overstates it."""
    target_length: Count | None = None
    """The length that is trained for, evaluated, and stated in the export."""
    temperature: Temperature | None = None
    """Multiplies Q and K. An export has its square folded into the weights of Q."""
    rope_theta: Positive | None = None
    """`base`: the new base frequency."""
    attention_factor: Positive | None = None
    """`yarn`, `longrope`: multiplies Q and K, through the config."""
    beta_fast: Positive | None = None
    """`yarn`: frequencies with more rotations than this in the native length are not scaled."""
    beta_slow: Positive | None = None
    """`yarn`: frequencies with fewer rotations than this in the native length are scaled in full."""
    mscale: Positive | None = None
    """`yarn`: the numerator's coefficient when the attention factor is derived."""
    mscale_all_dim: Positive | None = None
    """`yarn`: the denominator's coefficient when the attention factor is derived."""
    truncate: bool | None = None
    """`yarn`: round the two cut-offs to whole dimensions."""
    low_freq_factor: Positive | None = None
    """`llama3`: frequencies with fewer rotations than this in the native length are scaled in full."""
    high_freq_factor: Positive | None = None
    """`llama3`: frequencies with more rotations than this in the native length are not scaled."""
    short_factor: list[Positive] | None = None
    """`longrope`: a scale factor for each frequency, used within the native length."""
    long_factor: list[Positive] | None = None
    """`longrope`: a scale factor for each frequency, used beyond the native length."""

    @property
    def own_keys(self) -> dict[str, Any]:
        """The keys that are set, of those that belong to one type of scaling."""
        names = {name for keys in ROPE_KEYS.values() for name in keys}
        return self.model_dump(include=names, exclude_none=True)

    @model_validator(mode="after")
    def _keys_suit_type(self) -> Self:
        if self.type is None:
            return self
        foreign = sorted(self.own_keys.keys() - ROPE_KEYS.get(self.type, ()))
        if foreign:
            owners = " or ".join(name for name, keys in ROPE_KEYS.items() if foreign[0] in keys)
            raise ValueError(f"'{foreign[0]}' belongs to type {owners}, not {self.type}: remove it or change the type")
        return self


class Rope(RopeKeys):
    """A resolved scaling."""

    type: RopeType = "yarn"
    factor: Factor
    temperature: Temperature = 1.0

    @model_validator(mode="after")
    def _longrope_has_factors(self) -> Self:
        if self.type == "longrope" and self.long_factor is None:
            raise ValueError("type longrope needs long_factor, one number per rotary frequency")
        return self

    @model_validator(mode="after")
    def _keep_has_native_length(self) -> Self:
        if self.type == KEEP and self.native_length is None:
            raise ValueError(f"type {KEEP} with a factor needs native_length, the original's: or leave the factor out")
        return self
