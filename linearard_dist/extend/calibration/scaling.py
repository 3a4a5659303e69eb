"""Chooses the scaling and the temperature under which the untrained student does best, on short and on long text."""

import statistics
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from linearard_dist.config.rope import Rope
from linearard_dist.config.stages import Drills
from linearard_dist.data.drills import write_drills
from linearard_dist.data.samples import Sample
from linearard_dist.data.skip_positions import skipped_positions
from linearard_dist.data.vocabulary import Vocabulary
from linearard_dist.extend.calibration.probe import Probe
from linearard_dist.extend.calibration.text import CalibrationText
from linearard_dist.extend.scaling import TEMPERATURE_COEFFICIENTS, Scalings, Shape

SHORT_WINDOWS = 2
DRILL_WINDOWS = 4
GAPS = 8  # in the positions of a window that is shorter than the target
LOOKUP_WEIGHT = 0.5  # it stands for like skills that training does not practise, and about half of whose loss remains
FAR_FACT_WEIGHT = 0.25  # training mends most of that loss, and little of the loss at the end of a long text
# Spare range buys retrieval among look-alikes, which shows only after training, and costs short text. Training takes a
# short KL of up to this back to about 99% of the original's accuracy.
MAX_SHORT_KL = 0.12
MIN_GAIN = 0.02  # in nats. A smaller lead over the default may be the luck of these few windows


class Losses(NamedTuple):
    """Of the untrained student under one scaling, in nats per token."""

    short_kl: float  # from the unscaled model, at plain positions
    lookups: float  # on repeated values in tables of records, at plain positions
    tail: float  # at the end of a long text
    far_facts: float  # on the values that drills ask for, across skipped positions

    @property
    def total(self) -> float:
        return self.short_kl + LOOKUP_WEIGHT * self.lookups + self.tail + FAR_FACT_WEIGHT * self.far_facts


class Choice(NamedTuple):
    """The result of the search."""

    scaling: Rope
    short_kl: float  # of the scaling before its ramp was widened, which says how badly scaling damages this model
    table: str  # of all that was measured


def choose_scaling(
    probe: Probe, scalings: Scalings, text: CalibrationText, vocabulary: Vocabulary, target: int
) -> Choice:
    """Choose a shape at the default temperature, then its temperature, and then whether to widen its ramp.

    The shape is the best one of the most spare range that short text can afford, or else the best of all.
    """
    rng = np.random.default_rng(0)
    drills = [_with_drills(window, vocabulary, target, rng) for window in text.windows[:DRILL_WINDOWS]]
    long_text = _with_scored_tail(text.long_window(target), len(text.windows[0]), target, rng)
    measured: list[tuple[Rope, Losses]] = []

    def measure(scaling: Rope) -> Losses:
        for known, losses in measured:
            if known == scaling:
                return losses
        probe.use_scaling(scaling)
        losses = Losses(
            short_kl=statistics.fmean(map(probe.scaling_kl, text.windows[:SHORT_WINDOWS])),
            lookups=statistics.fmean(map(probe.answer_loss, text.tables)),
            tail=probe.answer_loss(long_text),
            far_facts=statistics.fmean(map(probe.answer_loss, drills)),
        )
        measured.append((scaling, losses))
        return losses

    def index_of_best(candidates: list[Rope]) -> int:
        totals = [measure(scaling).total for scaling in candidates]
        totals[0] -= MIN_GAIN
        return int(np.nan_to_num(totals, nan=np.inf).argmin())

    def best_of(shapes: list[Shape]) -> Shape:
        return shapes[index_of_best([scalings.build(shape) for shape in shapes])]

    def is_affordable(scaling: Rope) -> bool:
        return measure(scaling).short_kl <= MAX_SHORT_KL

    def roomiest_affordable(shapes: list[Shape]) -> Shape | None:
        for spare_range in sorted({shape.spare_range for shape in shapes if shape.spare_range > 1}, reverse=True):
            best = best_of([shape for shape in shapes if shape.spare_range == spare_range])
            if is_affordable(scalings.build(best)):
                return best
        return None

    shapes = scalings.shapes()
    shape = roomiest_affordable(shapes) or best_of(shapes)
    coefficients = list(TEMPERATURE_COEFFICIENTS)
    if is_affordable(scalings.build(shape)):
        coefficients = [each for each in coefficients if is_affordable(scalings.build(shape, each))]
    coefficient = coefficients[index_of_best([scalings.build(shape, each) for each in coefficients])]
    ramps = [scalings.build(each, coefficient) for each in (shape, scalings.widened(shape))]
    chosen = ramps[index_of_best(ramps)]

    rows = [["*" * (scaling == chosen), _label(scaling), *losses, losses.total] for scaling, losses in measured]
    headers = ["", "scaling", "short KL", "look-ups", "tail loss", "far facts", "total"]
    return Choice(chosen, measure(ramps[0]).short_kl, tabulate(rows, headers, tablefmt="plain", floatfmt=".3f"))


def _with_drills(window: np.ndarray, vocabulary: Vocabulary, target: int, rng: np.random.Generator) -> Sample:
    tokens = window.copy()
    weights = np.ones(len(tokens), np.float32)
    answers = np.zeros(len(tokens), bool)
    write_drills(tokens, weights, answers, Drills(), vocabulary, rng)
    return Sample(0, tokens, skipped_positions(len(tokens), target, GAPS, rng), weights, answers=answers)


def _with_scored_tail(window: np.ndarray, tail: int, target: int, rng: np.random.Generator) -> Sample:
    """If the window is shorter than the target, the gaps all come before its tail."""
    context = len(window) - tail
    positions = np.concatenate([skipped_positions(context, target - tail, GAPS, rng), np.arange(target - tail, target)])
    return Sample(0, window, positions, np.ones(len(window), np.float32), answers=np.arange(len(window)) >= context)


def _label(scaling: Rope) -> str:
    label = f"{scaling.type} ×{scaling.factor:g}"
    if scaling.low_freq_factor and scaling.high_freq_factor:
        label += f", cut-offs {scaling.low_freq_factor:g} and {scaling.high_freq_factor:g}"
    return f"{label}, temperature {scaling.temperature:.3g}"
