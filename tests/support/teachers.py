"""Tiny separate teachers, and what plain transformers says that a student should learn from them."""

import shutil

import torch
import transformers

from tests.support import tiny


def larger(assets):
    """Beside the tiny llama: another family, width, depth, set of heads, logit scale, native length and padding."""
    folder = assets.folder / "larger"
    if not folder.exists():
        shape = {"hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 6, "num_key_value_heads": 2}
        source = assets.model("granite", **shape, head_dim=16, max_position_embeddings=256)
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        model.resize_token_embeddings(320, mean_resizing=False)
        model.save_pretrained(shutil.copytree(source, folder))
    return folder


def scaled_and_trained(original, folder, **config_keys):
    """A model as someone else might extend it: linear scaling by 2, and all weights changed a little."""
    config = transformers.AutoConfig.from_pretrained(original)
    config.rope_parameters |= {"rope_type": "linear", "factor": 2.0}
    config.update({"max_position_embeddings": 2 * config.max_position_embeddings} | config_keys)
    model = transformers.AutoModelForCausalLM.from_pretrained(original, config=config)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.005 * torch.randn_like(parameter)
    model.save_pretrained(shutil.copytree(original, folder))
    return folder


@torch.no_grad()
def plain_kl(student, teacher, tokens):
    """The mean KL of the next-token distributions, over the tokenizer's tokens."""
    real = slice(len(tiny.tokenizer()))
    log_p, log_target = (model(tokens).logits[..., real].double().log_softmax(-1) for model in (student, teacher))
    return (log_target.exp() * (log_target - log_p)).sum(-1).mean().item()
