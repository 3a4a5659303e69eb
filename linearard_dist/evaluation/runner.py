"""`Runner`: scores and generates tokens through plain transformers, in memory that is linear in the length."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import transformers
from torch import Tensor

from linearard_dist.config.values import as_list
from linearard_dist.errors import InputError
from linearard_dist.models import rope
from linearard_dist.models.device_map import largest_device_share
from linearard_dist.ops.attention import fastest_first
from linearard_dist.ops.vocabulary import tile_rows
from linearard_dist.planning.evaluation_memory import CHUNK_TOKENS, TokenBytes

MAX_BATCH = 64
BATCH_SHARE = 0.6  # of the memory that the weights leave
BATCH_BYTES = {"cuda": 1 << 35, "cpu": 1 << 29}  # more gains no speed
CUDNN_TOKENS = 512
PADDING_STEP = 128  # a long prompt is padded to a multiple of this, so that cuDNN meets few shapes
PACK_TOKENS = 2048  # in one pass after a shared prefix. Its mask has a row for each, and a column for each key

Tokens = Sequence[int] | np.ndarray
T = TypeVar("T")


class TokenScores(NamedTuple):
    """For each scored token of a row. All are [scored], on the CPU."""

    losses: Tensor
    choices: Tensor  # what greedy decoding would have written there
    hits: Tensor


@contextlib.contextmanager
def open_runner(model: Any, budget: float) -> Iterator["Runner"]:
    """cuDNN attention is the fastest on a prompt, but plans anew for each shape, which makes it slow on few tokens."""

    def choose(_: Any, inputs: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        tokens = inputs[0] if inputs else options["input_ids"]
        is_pack = getattr(options.get("attention_mask"), "ndim", None) == 4
        torch.backends.cuda.enable_cudnn_sdp(tokens.shape[1] >= CUDNN_TOKENS and not is_pack)

    with torch.inference_mode(), fastest_first(), model.register_forward_pre_hook(choose, with_kwargs=True):
        yield Runner(model, budget)


class Runner:
    """A transformers model, run as its users will run it.

    Args:
        model: a causal LM on its device, or spread over several.
        budget: the bytes that it and its batches may take on each device.

    Attributes:
        stop_ids: the tokens at which its generation config ends a reply.
    """

    def __init__(self, model: Any, budget: float) -> None:
        self.model = model
        self.stop_ids = {token for token in as_list(model.generation_config.eos_token_id) if token is not None}
        model.generation_config = transformers.GenerationConfig()  # the model's own may sample, or penalise repeats
        config = model.config.get_text_config()
        device_type = "cuda" if model.device.type == "cuda" else "cpu"
        self._head = model.get_output_embeddings()
        share = largest_device_share(model)
        self._bytes = TokenBytes.from_config(config, model.dtype.itemsize).on_device(share)
        self._room = min((budget - share * model.get_memory_footprint()) * BATCH_SHARE, BATCH_BYTES[device_type])
        self._tile = tile_rows(config.vocab_size, device_type)
        # Versions of transformers differ in this name, and ignore an argument that they do not know.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._head_is_last = self._returns_head_output()
        # A window takes a mask, and so do grouped heads in fp32 on a GPU. Some scalings need all positions at once.
        masked = getattr(config, "sliding_window", None) or (device_type == "cuda" and model.dtype == torch.float32)
        depends_on_length = rope.parameters_of(config).get("rope_type") in ("dynamic", "longrope")
        self._chunk = CHUNK_TOKENS if masked and not depends_on_length else None
        self._can_pack = _obeys_mask_and_positions(config) and not depends_on_length

    def batches(self, items: Sequence[T], length: int, after: int = 0) -> Iterator[Sequence[T]]:
        """As many at a time as fit, for rows of `length` tokens that follow a prefix of `after`."""
        row = length * (self._bytes.cache + self._bytes.working) + after * self._bytes.branch
        size = min(max(int((self._room - after * self._bytes.cache) / row), 1), MAX_BATCH)
        return (items[start : start + size] for start in range(0, len(items), size))

    def prefill(self, tokens: Tokens) -> Any:
        """The cache of a prefix, which any number of calls to `score_after` and `generate_after` can share."""
        if (cache := self._forward(self._tensor([tokens]), None, use_cache=True)[1]) is None:
            raise InputError(
                "this model keeps no cache for questions to share: set eval.needles=0 eval.lookups=0 eval.questions=0"
            )
        return cache

    def score(self, rows: Sequence[Tokens], starts: Sequence[int]) -> list[TokenScores]:
        """How well the model predicts each row of one batch, from its start, at least 1, to its end."""
        return self._score_batch(None, rows, starts)

    def score_after(self, prefix: Any, rows: Sequence[Tokens], starts: Sequence[int]) -> list[TokenScores]:
        """Like `score`, for any number of rows that all follow the cached `prefix`."""
        pairs = list(zip(rows, starts, strict=True))
        longest = max(map(len, rows))
        if self._can_pack:
            size = max(PACK_TOKENS // longest, 1)
            packs = (pairs[first : first + size] for first in range(0, len(pairs), size))
            return [own for pack in packs for own in self._score_pack(prefix, *zip(*pack, strict=True))]
        batches = self.batches(pairs, longest, prefix.get_seq_length())
        return [own for batch in batches for own in self._score_batch(prefix, *zip(*batch, strict=True))]

    def generate(self, prompts: Sequence[Tokens], count: int, stop_ids: Sequence[int] = ()) -> list[list[int]]:
        """Greedy replies of `count` tokens, or up to and with the first of `stop_ids`."""
        tokens = self._tensor([prompt[::-1] for prompt in prompts]).flip(1)
        mask = self._tensor([np.ones(len(prompt)) for prompt in prompts]).flip(1)
        options: dict[str, Any] = {"eos_token_id": list(stop_ids), "pad_token_id": stop_ids[0]} if stop_ids else {}
        if self._chunk and tokens.shape[1] > self._chunk:
            options["prefill_chunk_size"] = self._chunk
        written = self.model.generate(tokens, attention_mask=mask, max_new_tokens=count, do_sample=False, **options)
        return [_until_stop(reply, stop_ids) for reply in written[:, tokens.shape[1] :].tolist()]

    def generate_after(
        self, prefix: Any, questions: Sequence[list[int]], count: int, stop_ids: Sequence[int]
    ) -> list[list[int]]:
        """Like `generate`, for questions that all follow the cached `prefix`.

        The rows advance in step, so none needs padding: a longer question is still being read while others reply.
        """
        cache = self._branch(prefix, len(questions))
        rows = [list(question) for question in questions]
        start = 0
        stop = min(map(len, rows))
        while True:
            hidden, cache = self._forward(self._tensor([row[start:stop] for row in rows]), cache, use_cache=True)
            for row, choice in zip(rows, self._logits(hidden[:, -1]).argmax(-1).tolist(), strict=True):
                if len(row) == stop:
                    row.append(choice)
            start = stop
            stop += 1
            replies = [row[len(question) :][:count] for row, question in zip(rows, questions, strict=True)]
            if all(len(reply) == count or set(reply) & set(stop_ids) for reply in replies):
                return [_until_stop(reply, stop_ids) for reply in replies]

    def _score_batch(self, prefix: Any, rows: Sequence[Tokens], starts: Sequence[int]) -> list[TokenScores]:
        tokens = self._tensor(rows)
        hidden = self._forward(tokens, self._branch(prefix, len(rows)), use_cache=prefix is not None)[0]
        return self._scores(hidden, tokens, rows, starts)

    def _score_pack(self, prefix: Any, rows: Sequence[Tokens], starts: Sequence[int]) -> list[TokenScores]:
        """Run the rows as one sequence, in which each sees the prefix and itself alone. So the cache is not copied."""
        tokens = self._tensor(rows)
        cached = prefix.get_seq_length()
        places = torch.arange(tokens.numel(), device=tokens.device)
        row_numbers = places // tokens.shape[1]
        is_visible = (row_numbers[:, None] == row_numbers).tril()
        mask = torch.zeros(len(places), cached + len(places), dtype=self.model.dtype, device=tokens.device)
        mask[:, cached:].masked_fill_(~is_visible, torch.finfo(mask.dtype).min)
        positions = cached + places % tokens.shape[1]
        hidden, _ = self._forward_chunk(
            tokens.view(1, -1), prefix, use_cache=True, attention_mask=mask[None, None], position_ids=positions[None]
        )
        prefix.crop(-len(places))
        return self._scores(hidden.view(*tokens.shape, -1), tokens, rows, starts)

    def _scores(
        self, hidden: Tensor, tokens: Tensor, rows: Sequence[Tokens], starts: Sequence[int]
    ) -> list[TokenScores]:
        """`hidden` and `tokens` hold the rows with their padding."""
        spans = [(n, start, len(row)) for n, (row, start) in enumerate(zip(rows, starts, strict=True))]
        states = torch.cat([hidden[n, start - 1 : stop - 1] for n, start, stop in spans])
        labels = torch.cat([tokens[n, start:stop] for n, start, stop in spans])
        tiles = [
            self._score_tile(*tile) for tile in zip(states.split(self._tile), labels.split(self._tile), strict=True)
        ]
        losses, choices = (torch.cat(column).cpu() for column in zip(*tiles, strict=True))
        sizes = [stop - start for _, start, stop in spans]
        return list(map(TokenScores, losses.split(sizes), choices.split(sizes), (choices == labels.cpu()).split(sizes)))

    def _branch(self, prefix: Any, rows: int) -> Any:
        """A copy of a prefix's cache for each of `rows`, or None for no prefix."""
        cache = copy.deepcopy(prefix)
        if cache is not None and rows > 1:
            cache.reorder_cache(torch.zeros(rows, dtype=torch.long, device=self.model.device))
        return cache

    def _tensor(self, rows: Sequence[Tokens]) -> Tensor:
        """[rows, longest], with zeros after the shorter rows, where no earlier token sees them."""
        padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for n, row in enumerate(rows):
            padded[n, : len(row)] = row
        return torch.from_numpy(padded).to(self.model.device)

    def _forward(self, tokens: Tensor, cache: Any, use_cache: bool) -> tuple[Tensor, Any]:
        """The head's input, [batch, T, width], and the cache."""
        length = tokens.shape[1]
        padding = -length % PADDING_STEP if self._can_pack and length >= CUDNN_TOKENS else 0
        chunks = torch.nn.functional.pad(tokens, (0, padding)).split(self._chunk or length + padding, 1)
        states = []
        for chunk in chunks:
            hidden, cache = self._forward_chunk(chunk, cache, use_cache=use_cache or len(chunks) > 1)
            states.append(hidden)
        if padding and cache is not None:
            cache.crop(-padding)
        return torch.cat(states, 1)[:, :length], cache

    def _forward_chunk(self, tokens: Tensor, cache: Any, **options: Any) -> tuple[Tensor, Any]:
        """The same, in one call of the model. The head itself is given only the last position."""
        states = []

        def divert(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            states.append(inputs[0])
            return inputs[0][:, -1:]

        with self._head.register_forward_pre_hook(divert):
            output = self.model(tokens, **{self._cache_name: cache}, **options)
        return states[0], next((value for value in output.values() if isinstance(value, transformers.Cache)), None)

    def _logits(self, states: Tensor) -> Tensor:
        if self._head_is_last:
            return self._head(states)
        # A pass over one token, with `states` slipped in before the head, caps or scales them as the model would.
        with self._head.register_forward_pre_hook(lambda *_: states[None]):
            return self.model(self._tensor([[0]]), use_cache=False).logits[0]

    def _score_tile(self, states: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._logits(states)
        losses = torch.nn.functional.cross_entropy(logits.float(), labels.to(logits.device), reduction="none")
        return losses, logits.argmax(-1)

    def _returns_head_output(self) -> bool:
        seen = []
        with self._head.register_forward_hook(lambda _, __, output: seen.append(output.float().cpu().clone())):
            logits = self.model(self._tensor([[0, 1]]), use_cache=False).logits
        return torch.equal(seen[0], logits.float().cpu())


def _obeys_mask_and_positions(config: Any) -> bool:
    """Whether tokens meet in full attention alone, so that a mask and position ids say all about their order."""
    layer_types = set(getattr(config, "layer_types", None) or [rope.FULL])
    has_state = any("mamba" in key for key in config.to_dict())
    has_window = getattr(config, "sliding_window", None)
    return bool(rope.parameters_of(config)) and layer_types == {rope.FULL} and not has_window and not has_state


def _until_stop(reply: list[int], stop_ids: Sequence[int]) -> list[int]:
    stop = next((number for number, token in enumerate(reply, 1) if token in stop_ids), len(reply))
    return reply[:stop]
