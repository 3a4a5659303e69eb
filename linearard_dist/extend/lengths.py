"""Settles a request's lengths from the model's config: the true native length, the target, and the sliding window."""

from typing import Any

from linearard_dist.config.reader import validate_section
from linearard_dist.config.rope import KEEP
from linearard_dist.errors import InputError, errors_under
from linearard_dist.extend.request import Request, RopeRequest
from linearard_dist.models import hub, rope
from linearard_dist.models.spec import check_config, window_of_every_layer


def with_true_lengths(request: Request, base: Any) -> Request:
    """Return `request` with a target in tokens, and with what it must set so that this model really reaches that.

    Raises:
        InputError: the model is not supported, takes the target already, or would be scaled twice over.
    """
    check_config(request.model, base)
    if request.rope.type == KEEP:
        return request.model_copy(update={"rope": _repair_keys(request, base)})
    keys = request.rope.model_dump(exclude_none=True)
    declared = rope.native_length(base)
    native = request.rope.native_length or rope.trained_length(base)
    if native != declared:
        keys["native_length"] = native
    keys = _with_target_in_tokens(keys, native)
    wanted = validate_section("rope", RopeRequest, keys)
    target = keys.get("target_length") or native * keys["factor"]

    is_scaled = rope.parameters_of(base)["rope_type"] != "default"
    already = f"the model is already scaled to {declared:,} tokens"
    if is_scaled and native < declared:
        raise InputError(
            f"rope.native_length: {already}, and a further scaling comes on top of that: leave this key out, or "
            "extend the unscaled model"
        )
    if wanted.target_length and target <= native:
        if is_scaled:
            raise InputError(
                f"rope.target_length: {already}: ask for more, or extend the unscaled model. To repair it at that "
                "length, give its original as the teacher, and no length"
            )
        raise InputError(
            f"rope.target_length: the model takes {native:,} tokens already: ask for more, "
            "or set rope.native_length if its config overstates that"
        )

    window = window_of_every_layer(base)
    sliding_window = request.sliding_window or ("remove" if window and window < target else None)
    return request.model_copy(update={"rope": wanted, "sliding_window": sliding_window})


def _repair_keys(request: Request, base: Any) -> RopeRequest:
    """The lengths of a repair: the native one is the original's, and the target is the one that the model states."""
    if request.teacher is None:
        raise InputError(f"rope.type: {KEEP} repairs a model from its original: name that as `teacher`")
    with errors_under("teacher"):
        original = hub.read_config(request.teacher, request.trust_remote_code)
        check_config(request.teacher, original)
    if (base.num_hidden_layers, base.hidden_size) != (original.num_hidden_layers, original.hidden_size):
        raise InputError(
            f"teacher: {request.teacher} has another depth or width than the model, so it is not its original. To "
            "learn from it, give the length to reach: --to, or rope.target_length"
        )
    stated = rope.length_beside(base, original)
    native = request.rope.native_length or min(rope.teaching_length(original), stated)
    if native > stated:
        raise InputError(f"rope.native_length: {native:,} is more than the {stated:,} that the model states")
    keys = {"factor": stated / native, "native_length": native, "temperature": 1}
    keys |= request.rope.model_dump(exclude_none=True)
    keys.setdefault("target_length", round(native * keys["factor"]))
    return validate_section("rope", RopeRequest, _with_target_in_tokens(keys, native))


def _with_target_in_tokens(keys: dict[str, Any], native: int) -> dict[str, Any]:
    target = keys.get("target_length")
    if isinstance(target, str):
        return keys | {"target_length": round(native * float(target.removesuffix("x")))}
    return keys
