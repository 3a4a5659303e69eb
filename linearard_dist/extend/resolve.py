"""Resolves a request into a recipe: measures the model and the data, and generates the synthetic corpora.

A run does that once, at its first start, and keeps the result.
"""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from linearard_dist.config.data import AUTO_CHAT, SYNTHETIC_CORPORA
from linearard_dist.config.rope import Rope
from linearard_dist.config.schema import Recipe
from linearard_dist.data.source_checks import check_data
from linearard_dist.data.sources import BUILT_IN_TEXT, on_hub
from linearard_dist.data.tokenization import DocumentTokenizer
from linearard_dist.data.vocabulary import Vocabulary
from linearard_dist.errors import InputError
from linearard_dist.evaluation.eval_data import check_files
from linearard_dist.extend import loading, rerun
from linearard_dist.extend.auto_recipe import LR_PER_WEIGHT_RMS, Measurements, apply_rule, two_digits
from linearard_dist.extend.batch_growth import with_grown_batches
from linearard_dist.extend.calibration import precision
from linearard_dist.extend.calibration.calibrate import Calibration, calibrate
from linearard_dist.extend.calibration.memory import probe_fits
from linearard_dist.extend.calibration.text import CalibrationText
from linearard_dist.extend.corpus_stats import CorpusStats, measure_corpus
from linearard_dist.extend.lengths import with_true_lengths
from linearard_dist.extend.request import Auto, Request
from linearard_dist.extend.sampling_pool import SamplingPool
from linearard_dist.extend.scaling import Scalings
from linearard_dist.extend.synthetic_files import write_synthetic_corpora
from linearard_dist.extend.teacher_losses import with_losses_for_teacher
from linearard_dist.models import hub
from linearard_dist.models.shared_vocabulary import check_shared_vocabulary
from linearard_dist.models.spec import ModelSpec, build_spec
from linearard_dist.parallel.hardware import Hardware, release_memory
from linearard_dist.planning.job_time import NO_PREPARATION, Preparation
from linearard_dist.planning.plan import Plan
from linearard_dist.planning.planner import choose_plan, make_plan
from linearard_dist.runs import auxiliary_files
from linearard_dist.runs.folder import RunFolder

TYPICAL_WEIGHT_RMS = 0.02  # stands in for the measured one in a dry run
NOT_CALIBRATED = (
    "The GPUs that rank 0 sees on its node are too small to calibrate this model, so the recipe has its default "
    "choices. Give it more or larger ones."
)

log = logging.getLogger(__name__)


class DryRun(NamedTuple):
    """A recipe as far as it is known without the model's weights."""

    recipe: Recipe
    estimates: Measurements | None = None  # what stands in for the measurements. None if the recipe is final

    @property
    def pending(self) -> tuple[str, ...]:
        """The synthetic corpora that have placeholder text until they are generated."""
        return tuple(self.estimates.synthetic_sources) if self.estimates else ()


def resolve_without_weights(request: Request, run: RunFolder, *, ranks: int = 1, read_hub: bool = False) -> DryRun:
    """Resolve `request` for `plan` and `preview`. It reads the config, the tokenizer and the data, and writes nothing.

    Args:
        request: what the user asked for.
        run: its output, whose choices are reused if it has begun.
        ranks: the job's number of ranks, with which the batches of a new automatic run grow.
        read_hub: open Hub datasets. Without that, each counts as plenty of plain text.
    """
    if request.is_complete:
        return DryRun(request.to_recipe())
    if resumed := rerun.resumed_recipe(request, run):
        run.check_recipe(resumed)
        return DryRun(resumed)

    base = hub.read_config(request.model, request.trust_remote_code)
    request = with_true_lengths(request, base)
    scaling = Scalings(request, base).default()
    if not request.has_auto_stages:
        return DryRun(request.to_recipe(rope=scaling))
    spec = build_spec(request, scaling)
    tokenizer = hub.load_tokenizer(request.model, request.trust_remote_code)
    estimates = Measurements(
        lr=two_digits(LR_PER_WEIGHT_RMS * TYPICAL_WEIGHT_RMS),
        corpora=_measure_corpora(request, tokenizer and DocumentTokenizer(tokenizer, spec.vocab_size), read_hub),
        synthetic_sources=dict.fromkeys(_synthetic_corpora(tokenizer), BUILT_IN_TEXT),
    )
    return DryRun(_automatic_recipe(request, scaling, spec, estimates, ranks), estimates)


def expected_preparation(request: Request, dry_run: DryRun, plan: Plan) -> Preparation:
    """Say what `resolve` will do with the weights, for the time and the warnings in the plan of a dry run."""
    if dry_run.estimates is None:
        return NO_PREPARATION
    ranks = plan.node_ranks if plan.hardware.sees_node_devices else 1
    node_devices = [torch.device("cuda", index) for index in range(ranks)]
    devices = _calibration_devices(plan, node_devices)
    calibrates = (request.auto or Auto()).calibrate and probe_fits(plan, devices)
    group_ranks = loading.ranks_per_copy(plan, node_devices)
    if group_ranks is None:
        return Preparation(teacher_copies=1, calibrates=calibrates)
    copies = sum(on_node // group_ranks for on_node in plan.hardware.nodes or [plan.layout.size])
    shares_node = ranks // group_ranks > 1
    return Preparation(copies, calibrates, reloads=calibrates and shares_node and len(devices) > 1)


def resolve(
    request: Request,
    run: RunFolder,
    device: torch.device,
    hardware: Hardware,
    world_size: int,
    pool: SamplingPool | None = None,
) -> Recipe:
    """Resolve `request` at the start of a job. For a new run with `stages: auto`, that loads the teacher.

    Args:
        request: what the user asked for.
        run: its output. The synthetic corpora are written there.
        device: where the teacher generates them, and is measured.
        hardware: what that device is.
        world_size: the job's number of ranks.
        pool: the job's other ranks, which share the generating and lend their devices to a large model.
    """
    # The draft is that of one rank, so that the synthetic text and the calibration do not depend on the job's size.
    draft, estimates = resolve_without_weights(request, run, read_hub=True)
    if estimates is None:
        return draft

    # Whatever would stop the job later is reported before the teacher is loaded.
    plan = make_plan(draft, world_size, hardware)
    tokenizer = hub.load_tokenizer(request.model, request.trust_remote_code)
    if tokenizer is None:
        raise InputError(f"model: {request.model} has no tokenizer, which the automatic recipe needs: write the stages")
    check_shared_vocabulary(draft, plan.spec, tokenizer)
    check_data(draft, tokenizer, plan.spec.vocab_size)
    check_files(draft.eval)
    auxiliary_files.fetch(request.model)

    with run.lock(), run.syncing():
        recipe = _resolve_with_teacher(request, plan, estimates, tokenizer, run, pool or SamplingPool([device]))
    release_memory()
    return recipe


def _resolve_with_teacher(
    request: Request,
    plan: Plan,
    estimates: Measurements,
    tokenizer: Any,
    run: RunFolder,
    pool: SamplingPool,
) -> Recipe:
    auto = request.auto or Auto()
    node_devices = pool.node_devices
    spec = plan.spec
    request = with_true_lengths(request, spec.base_config)
    base = loading.load_base(plan)
    measured = dataclasses.replace(estimates, lr=two_digits(LR_PER_WEIGHT_RMS * _weight_rms(base, spec)))
    if not loading.weights_fit(plan, node_devices):
        if auto.calibrate:
            log.warning(NOT_CALIBRATED)
        del base
        models = loading.Models(plan, pool.group_devices(plan))
        measured = _with_synthetic_corpora(measured, models, pool, tokenizer, run)
        return _automatic_recipe(request, plan.recipe.rope, spec, measured, plan.layout.size)

    models = loading.Models(plan, pool.group_devices(plan), base)
    del base
    vocabulary = Vocabulary.of(tokenizer, spec.vocab_size)
    largest_first = sorted(measured.corpora.values(), key=lambda stats: -stats.tokens)
    documents = [document for stats in largest_first for document in stats.opening]
    text = CalibrationText(documents, plan.recipe.stages[0].seq_len, tokenizer, spec.vocab_size, request.seed)
    chooses_precision = auto.calibrate and request.precision == "auto"
    if chooses_precision and (in_fp32 := _plan_if_fp32_is_needed(models.base(), plan, text, node_devices)):
        request = request.model_copy(update={"precision": "fp32"})
        plan = in_fp32
        models = loading.Models(plan, pool.group_devices(plan))
        release_memory()

    measured = _with_synthetic_corpora(measured, models, pool, tokenizer, run)
    chosen = Calibration(plan.recipe.rope)
    devices = _calibration_devices(plan, node_devices)
    if auto.calibrate and probe_fits(plan, devices):
        if devices != models.devices:  # other groups had some of them until now
            models = loading.Models(plan, devices)
            release_memory()
        scalings = Scalings(request, spec.base_config)
        lr_guess = None if auto.lr else measured.lr
        separate_teacher = models.separate_teacher()
        chosen = calibrate(models.base(), plan, devices, scalings, text, vocabulary, lr_guess, separate_teacher)
    elif auto.calibrate:
        log.warning(NOT_CALIBRATED)
    return _calibrated_recipe(request, chosen, measured, plan)


def _calibrated_recipe(request: Request, chosen: Calibration, measured: Measurements, plan: Plan) -> Recipe:
    """The job was accepted without the terms for heavy damage, so they are left out if they alone would not fit."""
    spec = build_spec(request, chosen.scaling)
    ranks = plan.layout.size
    measured = dataclasses.replace(measured, lr=chosen.lr or measured.lr, relation_weights=chosen.relation_weights)
    light = _automatic_recipe(request, chosen.scaling, spec, measured, ranks)
    if not chosen.is_heavily_damaged:
        return light
    measured = dataclasses.replace(measured, is_heavily_damaged=True)
    heavy = _automatic_recipe(request, chosen.scaling, spec, measured, ranks)
    light_fits, heavy_fits = (
        choose_plan(recipe, ranks, plan.hardware, spec).training_fits for recipe in (light, heavy)
    )
    if light_fits and not heavy_fits:
        log.warning("The terms for heavy damage do not fit these GPUs, so the recipe is that for light damage.")
        return light
    return heavy


def _calibration_devices(plan: Plan, node_devices: Sequence[torch.device]) -> tuple[torch.device, ...]:
    """Return rank 0's device alone if that is enough, and otherwise all of them."""
    own = node_devices[:1]
    return tuple(own if probe_fits(plan, own) else node_devices)


def _automatic_recipe(request: Request, scaling: Rope, spec: ModelSpec, measured: Measurements, ranks: int) -> Recipe:
    recipe = with_losses_for_teacher(apply_rule(request, scaling, spec, measured), spec)
    return with_grown_batches(recipe, ranks, min(spec.heads, spec.teacher.heads))


def _with_synthetic_corpora(
    measured: Measurements, models: loading.Models, pool: SamplingPool, tokenizer: Any, run: RunFolder
) -> Measurements:
    names = tuple(measured.synthetic_sources)
    paths = write_synthetic_corpora(pool.sampling(models), tokenizer, models.plan, names, run.synthetic)
    return dataclasses.replace(measured, synthetic_sources={name: run.address(path) for name, path in paths.items()})


def _plan_if_fp32_is_needed(
    base: Any, plan: Plan, text: CalibrationText, node_devices: Sequence[torch.device]
) -> Plan | None:
    """Return the plan in fp32, if bf16 changes the base model's output too much and fp32 fits."""
    if plan.dtype == torch.float32:
        return None
    kl = precision.rounding_kl(base, text.windows[:2])
    evidence = f"bf16 costs the original a KL of {kl:.2g}, and the limit is {precision.MAX_ROUNDING_KL}"
    if kl <= precision.MAX_ROUNDING_KL:
        log.info("Precision: bf16. %s.", evidence)
        return None
    recipe = plan.recipe.model_copy(update={"precision": "fp32"})
    in_fp32 = choose_plan(recipe, plan.layout.size, plan.hardware, plan.spec)
    if in_fp32.training_fits and loading.weights_fit(in_fp32, node_devices):
        log.info("Precision: fp32. %s.", evidence)
        return in_fp32
    log.warning("%s, but fp32 does not fit. For a better result, set precision=fp32 on larger or more GPUs", evidence)
    return None


def _synthetic_corpora(tokenizer: Any) -> tuple[str, ...]:
    is_chat_model = tokenizer is not None and bool(tokenizer.chat_template)
    return tuple(name for name in SYNTHETIC_CORPORA if is_chat_model or name != AUTO_CHAT)


def _measure_corpora(request: Request, tokenizer: DocumentTokenizer | None, read_hub: bool) -> dict[str, CorpusStats]:
    budget = (request.auto or Auto()).tokens
    stats = {}
    for name, corpus in request.data.corpora.items():
        if corpus.weight and (read_hub or not any(map(on_hub, corpus.source))):
            stats[name] = measure_corpus(name, corpus, tokenizer, budget)
        elif corpus.weight:
            stats[name] = CorpusStats()
    return stats


@torch.no_grad()
def _weight_rms(model: Any, spec: ModelSpec) -> float:
    """The root mean square of the Q/K/V weights."""
    weights = [module.weight for name, module in model.named_modules() if name.endswith(spec.projections)]
    sum_of_squares = sum(weight.float().square().sum().item() for weight in weights)
    return (sum_of_squares / sum(weight.numel() for weight in weights)) ** 0.5
