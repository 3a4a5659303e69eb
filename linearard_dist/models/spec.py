"""`ModelSpec`: a model's sizes, lengths and configs, read from its config and the recipe without loading weights."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from linearard_dist.config.rope import KEEP, Rope
from linearard_dist.config.schema import Recipe, RunSettings
from linearard_dist.errors import InputError, errors_under
from linearard_dist.models import hub, rope
from linearard_dist.models.architecture import Architecture, inspect_architecture
from linearard_dist.models.rope import FULL, SLIDING, RopeKind
from linearard_dist.ops.vocabulary import LogitTransform

_QUANTISATION_KEYS = ("quantization_config", "quantization", "compression_config")
# What a model's code does, though its config does not show it. The self-check would find it, but only after loading.
_ROPE_ONLY_WITH_WINDOW = ("afmoe", "cohere2", "cohere2_moe", "exaone4", "exaone_moe", "kolibri1")
_KNOWN_PROBLEMS = {
    "ministral3": "scales its queries by their position",
    "modernbert-decoder": "counts its sliding window in a non-standard way",
    "nanochat": "norms Q and K after RoPE",
    "roformer": "configures its RoPE in a non-standard way",
}


@dataclass(frozen=True)
class ModelSpec:
    """What planning and training need to know about a model and its RoPE scaling."""

    architecture: Architecture
    base_config: Any  # as published
    teacher_config: Any  # this model's as a teacher: the base's, without its sliding window if the recipe removes that
    student_config: Any  # the teacher's, with the RoPE scaling
    native_length: int
    target_length: int
    reach: int  # the length that the scaling covers, which may exceed the target
    temperature: float  # of the student's Q and K. No config states it: an export has it folded into Q
    layers: int
    width: int  # the hidden size
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    windows: tuple[int | None, ...]  # each layer's sliding window
    rope_kinds: tuple[RopeKind, ...]  # each layer's
    logit_transform: LogitTransform
    parameters: int
    separate_teacher: "ModelSpec | None" = None  # that of the recipe's `teacher`, with no scaling added

    @property
    def teacher(self) -> "ModelSpec":
        """The spec that has the teacher's sizes, `teacher_config` and `native_length`."""
        return self.separate_teacher or self

    @property
    def teacher_has_same_shape(self) -> bool:
        """Whether the teacher's Q, K, V and hidden states can be compared with the student's."""
        return self._shape == self.teacher._shape

    @property
    def shared_vocab_size(self) -> int:
        """The rows that both models' embeddings have. They may be padded to different sizes."""
        return min(self.vocab_size, self.teacher.vocab_size)

    @property
    def _shape(self) -> tuple[Any, ...]:
        rotation = (self.rope_kinds, rope.rotary_dim(self.base_config), self.architecture.interleaved)
        return self.layers, self.width, self.heads, self.kv_heads, self.head_dim, rotation

    @property
    def projections(self) -> tuple[str, ...]:
        """The names of the modules that produce Q, K and V."""
        return self.architecture.projections

    @property
    def active_parameters(self) -> int:
        """The parameters that one token uses: all but those of the experts that it is not routed to."""
        return self.parameters - self.architecture.inactive_parameters

    @property
    def scaled_layers(self) -> list[int]:
        """The indices of the layers whose RoPE is scaled."""
        return [layer for layer, kind in enumerate(self.rope_kinds) if kind == "scaled"]

    def describe_shape(self) -> str:
        """Such as "30 llama layers of width 576 with 9/3 heads of size 64"."""
        layers = f"{self.layers} {self.base_config.model_type} layers of width {self.width:,}"
        return f"{layers} with {self.heads}/{self.kv_heads} heads of size {self.head_dim}"

    def describe_scaling(self, scaling: Rope) -> str:
        """Such as "yarn ×4". For a base that was scaled already, it also gives the total factor."""
        parameters = rope.parameters_of(self.base_config)
        if scaling.type == KEEP and parameters["rope_type"] == "default":
            return f"the model's own base frequency of {parameters['rope_theta']:,.0f}"
        if scaling.type == KEEP:
            return f"the model's own {parameters['rope_type']} scaling"
        text = f"{scaling.type} ×{scaling.factor:g}"
        if parameters["rope_type"] != "default":
            before = parameters.get("factor") or self.native_length / parameters["original_max_position_embeddings"]
            text += f" on top of the base's ×{before:g}, so ×{before * scaling.factor:g} in all"
        return text

    def fold_temperature(self, model: Any) -> None:
        """Change an unpatched model's weights in place, so that it attends as the student does.

        The student's Q and K are each multiplied by the temperature, so Q alone takes its square.
        """
        if self.temperature == 1:
            return
        for index in self.scaled_layers:
            layer = model.base_model.layers[index]
            self.architecture.scale_queries(layer, self.temperature**2, self.heads, self.head_dim)


def read_spec(recipe: Recipe) -> ModelSpec:
    """Return the spec of the recipe's model, as `build_spec` does."""
    return build_spec(recipe, recipe.rope)


def read_student_spec(recipe: Recipe) -> ModelSpec:
    """Like `read_spec`, but without a separate teacher, which an export does not need and which may be gone."""
    return _spec_of_one_model(recipe, recipe.rope)


def build_spec(settings: RunSettings, scaling: Rope) -> ModelSpec:
    """Return the spec of the model in `settings` under `scaling`, with that of its separate teacher.

    Raises:
        InputError: if a model is not supported, or the scaling does not suit it.
    """
    spec = _spec_of_one_model(settings, scaling)
    if settings.teacher is None:
        return spec
    with errors_under("teacher"):
        config = hub.read_config(settings.teacher, settings.trust_remote_code)
        check_config(settings.teacher, config)
        native = spec.native_length if scaling.type == KEEP else rope.teaching_length(config)
        as_published = settings.model_copy(update={"model": settings.teacher, "sliding_window": "keep"})
        teacher = _spec_of_one_model(as_published, Rope(type=KEEP, factor=1, native_length=native))
    if teacher.logit_transform.cap != spec.logit_transform.cap:
        raise InputError(
            f"teacher: its final_logit_softcapping is {teacher.logit_transform.cap}, and the model's is "
            f"{spec.logit_transform.cap}: choose a teacher of the model's own family"
        )
    return replace(spec, separate_teacher=teacher)


def _spec_of_one_model(settings: RunSettings, scaling: Rope) -> ModelSpec:
    base = hub.read_config(settings.model, settings.trust_remote_code)
    if any(getattr(base, key, None) for key in _QUANTISATION_KEYS):
        raise InputError(f"model: {settings.model} is quantised: train the unquantised model and quantise the result")
    architecture = read_architecture(settings, base)
    if scaling.temperature != 1 and not architecture.can_fold_temperature:
        raise InputError(
            "rope.temperature: only a part of each head is rotated, or Q is clipped or normed in an unusual way, so "
            "it cannot be folded into the weights: set it to 1"
        )

    native = scaling.native_length or rope.native_length(base)
    if native > rope.max_native_length(base):
        raise InputError(
            f"rope.native_length: {native:,} is more than the {rope.max_native_length(base):,} that the model declares"
        )
    longest = max(rope.max_native_length(base), rope.stated_length(base))
    if scaling.type == KEEP and rope.reach(scaling, native) > longest:
        raise InputError(f"rope.factor: type {KEEP} adds no scaling, and the model's own ends at {longest:,} tokens")
    teacher = copy.deepcopy(base)
    if settings.sliding_window == "remove":
        _remove_window(teacher, rope.reach(scaling, native))
    return ModelSpec(
        architecture=architecture,
        base_config=base,
        teacher_config=teacher,
        student_config=rope.scaled_config(teacher, scaling, native),
        native_length=native,
        target_length=rope.target_length(scaling, native),
        reach=rope.reach(scaling, native),
        temperature=scaling.temperature,
        layers=base.num_hidden_layers,
        width=base.hidden_size,
        heads=base.num_attention_heads,
        kv_heads=getattr(base, "num_key_value_heads", None) or base.num_attention_heads,
        head_dim=rope.head_dim(base),
        vocab_size=base.vocab_size,
        windows=_windows(teacher),
        rope_kinds=_rope_kinds(base),
        logit_transform=_logit_transform(base),
        parameters=architecture.parameters,
    )


def read_architecture(settings: RunSettings, base: Any) -> Architecture:
    """Inspect the model with the config `base`. Raises InputError if it is not supported."""
    check_config(settings.model, base)
    meta_model = hub.meta_model(settings.model, base, settings.trust_remote_code)
    try:
        return inspect_architecture(meta_model)
    except InputError as error:
        raise _unsupported(settings.model, base, str(error)) from None


def check_config(model: str, config: Any) -> None:
    """Raise InputError if `config` shows that `model` is not supported, such as by having no RoPE."""
    if problem := _config_problem(config):
        raise _unsupported(model, config, problem)


def window_of_every_layer(config: Any) -> int | None:
    """Return how far attention reaches at most, or None if some layer sees the whole text."""
    windows = _windows(config)
    return max(filter(None, windows)) if all(windows) else None


def _declared(config: Any, key: str) -> Any:
    """Return a config's value, or None if its class does not declare the key: another tool may have left it there."""
    return getattr(config, key) if hasattr(type(config), key) else None


def _unsupported(model: str, config: Any, problem: str) -> InputError:
    return InputError(
        f"model: {model} is a '{config.model_type}' model, which {problem}. docs/models.md says what works"
    )


def _config_problem(config: Any) -> str | None:
    """Return why the model is not supported, as the end of the sentence "The model ...", or None."""
    if config.model_type in _KNOWN_PROBLEMS:
        return _KNOWN_PROBLEMS[config.model_type]
    if config.get_text_config(decoder=True) is not config and config.sub_configs:
        return "holds its decoder beside other models, as only Gemma 3 and Mistral Small 3 may: save it by itself"
    if not getattr(config, "rope_parameters", None):
        if getattr(config, "rotary_dim", None):
            return "configures its RoPE in a non-standard way"
        return "has no RoPE to scale"
    if getattr(config, "is_heterogeneous", False):
        return "has layers of different shapes"
    if not all(hasattr(config, key) for key in ("num_hidden_layers", "max_position_embeddings")):
        return "is not one stack of attention layers with a context length"
    if unknown_types := set(_layer_types(config)) - {FULL, SLIDING}:
        return f"has layers of the type {min(unknown_types)}"
    if "scaled" not in _rope_kinds(config):
        return "has no layer with both full attention and RoPE"
    return None


def _logit_transform(config: Any) -> LogitTransform:
    multiplier = _declared(config, "logit_scale") or 1
    divisor = _declared(config, "logits_scaling") or 1
    return LogitTransform(scale=multiplier / divisor, cap=_declared(config, "final_logit_softcapping"))


def _layer_types(config: Any) -> list[str]:
    """Without `layer_types`, a config's sliding window, if it has one, applies to every layer."""
    return _declared(config, "layer_types") or [SLIDING] * config.num_hidden_layers


def _windows(config: Any) -> tuple[int | None, ...]:
    switched_off = _declared(config, "use_sliding_window") is False
    window = None if switched_off else _declared(config, "sliding_window")
    return tuple(window if layer_type == SLIDING else None for layer_type in _layer_types(config))


def _rope_kinds(config: Any) -> tuple[RopeKind, ...]:
    rope_by_layer_type = rope.scaled_layer_type(config) is not None
    has_rope = _declared(config, "no_rope_layers") or [True] * config.num_hidden_layers  # 1 is RoPE, despite the name

    def rope_kind(layer: int, layer_type: str) -> RopeKind:
        if not has_rope[layer]:
            return None
        if config.model_type in _ROPE_ONLY_WITH_WINDOW and config.sliding_window:
            return "local" if layer_type == SLIDING else None
        if not rope_by_layer_type:
            return "scaled"
        if not config.rope_parameters.get(layer_type):
            return None
        return "local" if layer_type == SLIDING else "scaled"

    return tuple(rope_kind(layer, layer_type) for layer, layer_type in enumerate(_layer_types(config)))


def _remove_window(config: Any, reach: int) -> None:
    if rope.scaled_layer_type(config):
        raise InputError("sliding_window: this model's windowed layers have a RoPE of their own, so keep the window")
    # A model that has layer types and no switch builds a windowed mask in any case, and needs a number for it.
    needs_number = _declared(config, "layer_types") and _declared(config, "use_sliding_window") is None
    full_attention = {
        "sliding_window": reach if needs_number else None,
        "use_sliding_window": False,
        "layer_types": [FULL] * config.num_hidden_layers,
    }
    for key, value in full_attention.items():
        if getattr(config, key, None):
            setattr(config, key, value)
