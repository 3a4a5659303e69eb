"""The formulas written out densely, in float64 and on plain transformers, to check the product against."""

import contextlib

import torch
import transformers


def attention_kl(qs, ks, qt, kt, mask=None, causal=True, scale=None):
    """Per row, [batch, heads, T]."""
    batch, heads, length, dim = qs.shape
    real = torch.ones(batch, length, dtype=torch.bool, device=qs.device) if mask is None else mask
    visible = real[:, None, None, :].expand(batch, 1, length, length)
    visible = visible.tril() if causal else visible

    def log_probabilities(q, k):
        logits = q.double() @ k.double().repeat_interleave(heads // k.shape[1], 1).mT * (scale or dim**-0.5)
        return logits.masked_fill(~visible, -1e300).log_softmax(-1)

    student, teacher = log_probabilities(qs, ks), log_probabilities(qt.detach(), kt.detach())
    return (teacher.exp() * (teacher - student) * visible).sum(-1) * real[:, None]


def relative_error(value, reference):
    return ((value.double() - reference).norm() / reference.norm().clamp_min(1e-30)).item()


def rotate(x, positions, frequencies):
    angles = positions[..., None].double() * frequencies.double()
    half = len(frequencies)
    turned = torch.complex(x[..., :half].double(), x[..., half : 2 * half].double()) * torch.polar(
        torch.ones_like(angles), angles
    )
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :].double()], -1)


def _recording_attention(module, q, k, v, mask, scaling, **options):
    """Plain attention that notes its Q, K and V. With `module.grouping`, far pairs are turned to grouped positions."""
    module.seen = {"q": q, "k": k, "v": v}
    at = torch.arange(q.shape[2])
    distance = at[:, None] - at
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = q @ k.mT
    if (grouping := getattr(module, "grouping", None)) and not options.get("sliding_window"):
        near, group, frequencies = grouping
        far_q = rotate(q, at // group + near - near // group - at, frequencies)
        logits = torch.where(distance < near, logits, (far_q @ rotate(k, at // group - at, frequencies).mT).to(q.dtype))
    hidden = (distance < 0) | (distance >= (options.get("sliding_window") or len(at)))
    logits = cap * (logits * scaling / cap).tanh() if (cap := options.get("softcap")) else logits * scaling
    return (logits.masked_fill(hidden, -torch.inf).softmax(-1) @ v).transpose(1, 2), None


transformers.AttentionInterface.register("recording", _recording_attention)


def load(path, config=None):
    return transformers.AutoModelForCausalLM.from_pretrained(path, config=config, attn_implementation="recording")


def run(model, tokens, positions=None, grouping=None):
    """(each layer's Q/K/V, hidden states after each layer, logits)"""
    modules = [getattr(layer, "self_attn", None) or layer.attention for layer in model.base_model.layers]
    for module in modules:
        module.grouping = grouping and (*grouping, model.base_model.rotary_emb.inv_freq)
    out = model(tokens, position_ids=positions, output_hidden_states=True, use_cache=False)
    return [module.seen for module in modules], out.hidden_states[1:], out.logits


def terms(student, teacher, tokens, positions, weights, layers, grouping, skipped):
    """Every loss term, unweighted, for a whole batch."""
    qkv, hidden, logits = run(student, tokens, positions)
    with torch.no_grad():
        target_qkv, target_hidden, target_logits = run(teacher, tokens, grouping=grouping)
    if grouping:  # the teacher's Q and K, turned back and then by the student's RoPE
        at, ours, theirs = torch.arange(tokens.shape[1]), student.base_model.rotary_emb, teacher.base_model.rotary_emb
        for seen in target_qkv:
            for kind in "qk":
                seen[kind] = rotate(seen[kind], at, ours.inv_freq - theirs.inv_freq) * ours.attention_scaling
    found = {}
    for kind in "v" if skipped else "qkv":
        pairs = [(qkv[layer][kind], target_qkv[layer][kind]) for layer in layers]
        found[2 * kind] = sum(attention_kl(s, s, t, t).mean() for s, t in pairs) / len(layers)
    log_p, log_target = logits.double().log_softmax(-1), target_logits.double().log_softmax(-1)
    return found | {
        "relation": sum(found.values()),
        "logit": (log_target.exp() * (log_target - log_p)).sum(-1).mean(),
        "lm": -(log_p[:, :-1].gather(-1, tokens[:, 1:, None])[..., 0] * weights[:, 1:]).mean(),
        "hidden": sum(1 - torch.cosine_similarity(hidden[n], target_hidden[n], -1).mean() for n in layers),
    }


@contextlib.contextmanager
def largest_tensor():
    """Gives a list whose only item becomes the most elements that any operation produced."""
    from torch.utils._python_dispatch import TorchDispatchMode

    largest = [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                largest[0] = max(largest[0], result.numel())
            return result

    with Watch():
        yield largest
