"""Samples continuations from a model. Each one has its own seed, so it does not depend on the batch that it is in."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from linearard_dist import progress
from linearard_dist.models.device_map import largest_device_share
from linearard_dist.planning.evaluation_memory import TokenBytes

SAMPLER_VERSION = 2  # part of a corpus file's name. Raise it when the same seed gives other text
TOP_K = 50
MAX_CANDIDATES = 256  # the top k and the tokens that tie with the last of them, which is common in bf16
MAX_BATCH = {"cuda": 2048, "cpu": 32}
MEMORY_SHARE = 0.5  # of what the weights leave free, for a batch
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN plans for each length


class Prompt(NamedTuple):
    """One row to continue."""

    ids: list[int]
    seed: list[int]  # of this row's random numbers


class Decoding(NamedTuple):
    """How to continue the prompts."""

    min_tokens: int
    max_tokens: int
    temperature: float
    stop_ids: list[int]
    suppressed_ids: list[int]

    def longest_row(self, prompts: Sequence[Prompt]) -> int:
        """Return the most tokens that one of `prompts` can have together with its continuation."""
        return max((len(prompt.ids) for prompt in prompts), default=0) + self.max_tokens


SampleFunction = Callable[[Sequence[Prompt], Decoding], list[list[int]]]  # as `ModelSampler.sample`


class ModelSampler:
    """Samples from one copy of a model, in batches that fit its memory.

    Args:
        model: a transformers model on its devices.
        free_bytes: the memory that the weights leave free on the fullest of them.
    """

    def __init__(self, model: Any, free_bytes: float) -> None:
        self._model = model
        per_token = TokenBytes.from_config(model.config, model.dtype.itemsize).on_device(largest_device_share(model))
        self._batch_tokens = MEMORY_SHARE * free_bytes / (per_token.branch + per_token.working)
        model.generation_config = transformers.GenerationConfig()  # without the model's own sampling settings

    def sample(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[list[int]]:
        """Return the token ids that continue each prompt, up to and without its stop token."""
        rows_that_fit = max(self._batch_tokens // decoding.longest_row(prompts), 1)
        batch_size = int(min(rows_that_fit, MAX_BATCH[self._model.device.type]))
        continuations = []
        for first in range(0, len(prompts), batch_size):
            batch = prompts[first : first + batch_size]
            continuations += self._sample_batch(batch, decoding)
            if phase := progress.current():
                phase.advance(len(batch) * decoding.max_tokens)
        return continuations

    def _sample_batch(self, prompts: Sequence[Prompt], decoding: Decoding) -> list[list[int]]:
        device = self._model.device
        rows = [torch.tensor(prompt.ids) for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_side="left").to(device)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left").to(device)
        uniforms = np.stack([np.random.default_rng(prompt.seed).random(decoding.max_tokens) for prompt in prompts])
        draw = _DrawToken(torch.from_numpy(uniforms).to(device), ids.shape[1], decoding.temperature)
        config = transformers.GenerationConfig(
            do_sample=False,  # `draw` samples, after the two processors that these settings add
            min_new_tokens=decoding.min_tokens,
            suppress_tokens=decoding.suppressed_ids or None,
            max_new_tokens=decoding.max_tokens,
            eos_token_id=decoding.stop_ids,
            pad_token_id=decoding.stop_ids[0],
        )
        processors = transformers.LogitsProcessorList([draw])
        with torch.inference_mode(), sdpa_kernel(_BACKENDS):
            output = self._model.generate(
                ids, attention_mask=mask, generation_config=config, logits_processor=processors
            )
        stop_ids = set(decoding.stop_ids)
        padded = output[:, ids.shape[1] :].tolist()
        return [list(itertools.takewhile(lambda token: token not in stop_ids, row)) for row in padded]


class _DrawToken(transformers.LogitsProcessor):
    """Top-k sampling by inverse CDF. It gives the drawn token an infinite score, so that greedy search takes it.

    Args:
        uniforms: a float64 number in [0, 1) for each row and each new token, on the device of the scores.
        prompt_length: of the padded prompts.
        temperature: divides the scores.
    """

    def __init__(self, uniforms: Tensor, prompt_length: int, temperature: float) -> None:
        self._uniforms = uniforms
        self._prompt_length = prompt_length
        self._temperature = temperature

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        logits, tokens = scores.topk(min(MAX_CANDIDATES, scores.shape[1]))
        cutoff = logits[:, :TOP_K][:, -1:]
        logits = logits.masked_fill(logits < cutoff, -torch.inf)

        # `topk` may order ties differently in a batch of another size, so the CDF runs in order of token id.
        tokens, order = tokens.sort()
        logits = logits.gather(1, order).double()
        cdf = (logits / self._temperature).softmax(1).cumsum(1)
        step = input_ids.shape[1] - self._prompt_length
        drawn = (cdf[:, :-1] <= self._uniforms[:, step, None]).sum(1, keepdim=True)
        return scores.scatter(1, tokens.gather(1, drawn), torch.inf)
