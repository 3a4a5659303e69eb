"""The rule behind `stages: auto`: chooses the stages, the corpora and what is tuned, for a model and a token budget.

There is a short stage with skipped positions, and then a long one at the target length. Each step has four batches:

    practice    the user's text with retrieval drills
    anchor      every kind of text at plain positions, distilled from the teacher. What is not anchored drifts
    quiz        passages with questions, for quoting from earlier text
    records     tables with repeated lines, for exact look-ups among many look-alikes
"""

from dataclasses import dataclass, field
from typing import Any

from linearard_dist.config.data import AUTO_CHAT, AUTO_CODE, AUTO_QUIZ, AUTO_RECORDS, AUTO_TEXT, Corpus
from linearard_dist.config.rope import Rope
from linearard_dist.config.schema import Recipe, TuneKeys
from linearard_dist.config.stages import RelationWeights
from linearard_dist.data.sources import BUILT_IN_CODE
from linearard_dist.extend.budget import LONG_TOKEN_SHARE, divide_budget
from linearard_dist.extend.corpus_stats import CorpusStats
from linearard_dist.extend.request import Auto, Request
from linearard_dist.extend.shares import Demand, choose_shares
from linearard_dist.models.spec import ModelSpec

MAX_SHORT_LENGTH = 4096  # of every batch but the long stage's practice
MIN_SHORT_LENGTH = 128
MIN_STEPS = 24  # a small budget shortens those sequences until it has room for so many steps
BATCH = 2  # of the short stage's practice, and of the anchor
LR_PER_WEIGHT_RMS = 0.003
LONG_LR_RATIO = 0.6
BETAS = (0.8, 0.95)  # a stage has too few steps for Adam's usual, longer memory
LORA_ABOVE_PARAMETERS = 3e9
LORA_RANK = 256

SHORT_LOSS = {"relation": 1, "logit": 3, "lm": 1}
LONG_LOSS = {"relation": 0.5, "lm": 1}
ANCHOR_LOSS = {"relation": 0.5, "logit": 8}
QUIZ_LOSS = {"logit": 2, "lm": 10}
RECORDS_LOSS = {"logit": 1, "lm": 5}
ANCHOR_WEIGHTS = {AUTO_CODE: 3, AUTO_TEXT: 1, AUTO_CHAT: 6}
ANCHOR_USER_WEIGHT = 2  # the user's corpora divide it

# Two further terms for a heavily damaged model. They keep more of short text, and cost retrieval among look-alikes.
LONG_LOGIT_WEIGHT = 6
MAX_LOGIT_STRETCH = 4  # of the teacher. Grouped any further, it predicts much worse than with its input cut
ANCHOR_HIDDEN_WEIGHT = 25
ANCHOR_HIDDEN_DEPTHS = (0.25, 0.5, 0.7, 0.9)  # of the layers whose outputs `hidden` aligns

Keys = dict[str, Any]  # a part of a recipe, as it is written in YAML


@dataclass(frozen=True)
class Measurements:
    """What the rule needs to know beyond the request and the model's config.

    Attributes:
        lr: the short stage's learning rate, unless the request sets it.
        corpora: of each of the user's corpora that has a weight.
        synthetic_sources: the source of each synthetic corpus that there is.
        relation_weights: for every batch.
        is_heavily_damaged: whether the untrained student is far from the original on short text.
    """

    lr: float
    corpora: dict[str, CorpusStats]
    synthetic_sources: dict[str, str]
    relation_weights: RelationWeights = field(default_factory=RelationWeights)
    is_heavily_damaged: bool = False


def apply_rule(request: Request, scaling: Rope, spec: ModelSpec, measured: Measurements) -> Recipe:
    """Return the recipe for a request with `stages: auto`. `spec` describes the model under `scaling`."""
    added = {AUTO_CODE: BUILT_IN_CODE} | measured.synthetic_sources
    corpora = request.data.corpora | {name: Corpus(source=(source,), repeat=True) for name, source in added.items()}
    return request.to_recipe(
        rope=scaling,
        tune=_choose_tune(request.tune, spec.parameters),
        optimizer=request.optimizer.with_betas_or(BETAS),
        data={"corpora": corpora},
        stages=_stages(request, spec, measured),
    )


def short_length(native_length: int, tokens: int) -> int:
    """Return the length of the short sequences, for a budget of `tokens`."""
    length = min(native_length // 2, MAX_SHORT_LENGTH)
    sequences = 2 * BATCH + 2  # with the quiz and the records
    while length > MIN_SHORT_LENGTH and sequences * length * MIN_STEPS > tokens:
        length //= 2
    return length


def tokens_drawn(recipe: Recipe, corpus: str) -> int:
    """Return about how many tokens a recipe that the rule wrote takes from one of its corpora."""
    total = 0.0
    for stage in recipe.stages:
        for spec in stage.batch_specs:
            weights = {name: weight for name, weight in (spec.corpora or {}).items() if weight}
            total += stage.steps * spec.batch * spec.seq_len * weights.get(corpus, 0) / sum(weights.values())
    return round(total)


def two_digits(value: float) -> float:
    """Round to two significant digits, so that the stored recipe reads well."""
    return float(f"{value:.2g}")


def _choose_tune(wanted: TuneKeys, parameters: int) -> Keys:
    chosen: Keys = {"method": wanted.method or ("lora" if parameters > LORA_ABOVE_PARAMETERS else "qkv")}
    if chosen["method"] == "lora":
        chosen["rank"] = LORA_RANK
    return chosen | wanted.model_dump(exclude_none=True)


def _stages(request: Request, spec: ModelSpec, measured: Measurements) -> list[Keys]:
    auto = request.auto or Auto()
    length = short_length(spec.native_length, auto.tokens)
    skip = {"share": 0.85, "far": 0.25, "reach": min(spec.target_length + length // 2, spec.reach)}
    built_in = {AUTO_CODE, *measured.synthetic_sources}

    anchor: Keys = {"batch": BATCH, "loss": ANCHOR_LOSS, "relation_weights": measured.relation_weights}
    if measured.is_heavily_damaged:
        anchor["loss"] = ANCHOR_LOSS | {"hidden": ANCHOR_HIDDEN_WEIGHT}
        anchor["hidden_layers"] = sorted({int(depth * spec.layers) for depth in ANCHOR_HIDDEN_DEPTHS})
    mix = [anchor]
    if AUTO_QUIZ in built_in:
        mix.append({"batch": 1, "loss": QUIZ_LOSS, "corpora": {AUTO_QUIZ: 1}})
    if AUTO_RECORDS in built_in:
        mix.append({"batch": 1, "loss": RECORDS_LOSS, "corpora": {AUTO_RECORDS: 1}, "skip": skip | {"share": 0.7}})
    mix_tokens = length * sum(batch["batch"] for batch in mix)
    short_steps, long_steps = divide_budget(
        auto.tokens, BATCH * length + mix_tokens, spec.target_length + mix_tokens, LONG_TOKEN_SHARE
    )

    anchor_weights: dict[str, float] = {name: weight for name, weight in ANCHOR_WEIGHTS.items() if name in built_in}
    user_share = ANCHOR_USER_WEIGHT / (ANCHOR_USER_WEIGHT + sum(anchor_weights.values()))
    shares = choose_shares(
        {name: corpus.weight for name, corpus in request.data.corpora.items() if corpus.weight},
        measured.corpora,
        anchor=Demand(user_share * (short_steps + long_steps) * BATCH * length, length),
        short=Demand(short_steps * BATCH * length, length),
        long=Demand(long_steps * spec.target_length, spec.target_length),
    )
    # The built-in corpora make up for what the cap on passes has taken from the user's.
    filled = min(sum(shares.anchor.values()), 1)  # one sample of each of many corpora may add up to more
    weight_per_share = user_share * sum(anchor_weights.values()) / (1 - user_share * filled)
    user_weights = {name: two_digits(weight_per_share * share) for name, share in shares.anchor.items()}
    anchor["corpora"] = anchor_weights | user_weights
    fillers = [name for name in (AUTO_CODE, AUTO_TEXT) if name in built_in]

    lr = auto.lr or measured.lr
    both = {
        "final_lr_ratio": 0,
        "relation_weights": measured.relation_weights,
        "mix": [{"seq_len": length} | batch for batch in mix],
    }
    short = {
        "seq_len": length,
        "batch": BATCH,
        "corpora": _filled_up(shares.short, fillers),
        "steps": short_steps,
        "lr": lr,
        "warmup": min(short_steps // 4, 8),
        "loss": SHORT_LOSS,
        "skip": skip,
        "drills": {"weight": 6, "first_weight": 20, "text_weight": 1.5},
    }
    long = {
        "seq_len": spec.target_length,
        "corpora": _filled_up(shares.long, fillers),
        "steps": long_steps,
        "lr": two_digits(LONG_LR_RATIO * lr),
        "warmup": min(long_steps // 4, 2),
        "loss": LONG_LOSS,
        "drills": {"per_4k": 8, "text_weight": 6},
    }
    if measured.is_heavily_damaged and spec.target_length <= MAX_LOGIT_STRETCH * spec.teacher.native_length:
        long["loss"] = LONG_LOSS | {"logit": LONG_LOGIT_WEIGHT}
        long["long_teacher"] = {"near": max(spec.teacher.native_length // 2, 1)}
    return [both | short, both | long]  # short steps after the long ones would undo part of their retrieval


def _filled_up(shares: dict[str, float], fillers: list[str]) -> dict[str, float]:
    """Return the weights of a batch in which `fillers` divide what the user's corpora leave."""
    missing = round(1 - sum(shares.values()), 2)
    if missing > 0:
        shares = shares | dict.fromkeys(fillers, missing / len(fillers))
    return {name: two_digits(share) for name, share in shares.items()}
