"""A language model that is written, not trained, so that a test can take away one skill and leave the rest.

It finds the longest earlier occurrence of the text that it has just read, and predicts what came next there.
"""

import copy

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

from tests.support import tiny

NATIVE, TARGET = 1024, 2048
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


class CopierConfig(transformers.PreTrainedConfig):
    model_type = "copier"

    def __init__(self, span=64, reach=TARGET, sure_until=TARGET, unsure="1", muted="", **options):
        self.span = span  # the most tokens that it compares
        self.reach = reach  # how far back it sees
        self.sure_until = sure_until  # the position from which it makes the same choices with less confidence
        self.unsure = unsure  # that confidence
        self.muted = muted  # a token that it never predicts
        self.vocab_size = self.hidden_size = len(tiny.tokenizer())
        self.num_hidden_layers = self.num_attention_heads = 1
        super().__init__(**{"eos_token_id": 1, "tie_word_embeddings": False} | options)


class Copier(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class = CopierConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = torch.nn.Embedding(config.vocab_size, 1)
        self.lm_head = torch.nn.Linear(config.vocab_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, cache=None, past_key_values=None, attention_mask=None, use_cache=False, **_):
        self.embed_tokens(input_ids)
        seen, cache = input_ids, past_key_values if cache is None else cache
        if use_cache:
            cache = transformers.DynamicCache() if cache is None else cache
            seen = cache.update(*[input_ids[:, None, :, None].float()] * 2, 0)[0].flatten(1).long()
        first = seen.shape[1] - input_ids.shape[1]
        choices = torch.tensor([list(self._predict("".join(map(chr, row)), first)) for row in seen.tolist()])
        sure = torch.arange(first, seen.shape[1]) < self.config.sure_until
        confidence = torch.where(sure, 5.0, float(self.config.unsure))
        hidden = torch.nn.functional.one_hot(choices, self.config.vocab_size) * confidence[:, None]
        return CausalLMOutputWithPast(None, self.lm_head(hidden), cache)

    def _predict(self, text, first):
        config, size = self.config, self.config.span
        muted = tiny.tokenizer().convert_tokens_to_ids(config.muted) if config.muted else None
        for end in range(first + 1, len(text) + 1):
            size = min(size + 1, config.span, end)
            while size and (at := text.rfind(text[end - size : end], max(end - config.reach, 0), end - 1)) < 0:
                size -= 1
            choice = ord(text[at + size]) if size else 0
            yield 0 if choice == muted else choice


transformers.AutoConfig.register("copier", CopierConfig)
transformers.AutoModelForCausalLM.register(CopierConfig, Copier)


def save(folder, length=TARGET, chat=False, **damage):
    model = Copier(CopierConfig(max_position_embeddings=length, **damage))
    torch.nn.init.eye_(model.lm_head.weight)
    torch.nn.init.zeros_(model.embed_tokens.weight)
    model.save_pretrained(folder)
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = TEMPLATE if chat else None
    tokenizer.save_pretrained(folder)
    return str(folder)
