"""The recipe's `eval` section."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from linearard_dist.config.values import Count, CountOrZero, Location, Positive, Section, Weight, as_list, one_of

NEEDLE_TASKS = ("single", "multi_key", "multi_value", "multi_query")
TASKS = (*NEEDLE_TASKS, "variable_tracking", "common_words", "frequent_words")
CPU_MAX_LENGTH = 512

Percent = Annotated[float, Field(ge=0, le=100)]


class Limits(Section):
    """What a model must reach to be ready. docs/evaluation.md gives the units."""

    short_accuracy: Weight = 99.0
    tail_perplexity: Positive = 1.03
    single: Percent = 90.0
    single_depth: Percent = 50.0
    multi_key: Weight = 0.8
    qa: Positive = 1.1
    chat: Percent = 95.0
    chat_end: Percent = 90.0
    lm_eval: dict[str, Weight] = Field(default_factory=dict)  # by task, in percent of the teacher's score


class Eval(Section):
    """What is left unset is sized to the machine and the model."""

    enabled: bool = True
    every: CountOrZero = 0
    untrained: bool = True
    seed: CountOrZero = 0
    short_len: Annotated[Count, Field(ge=2)] | None = None
    short_windows: Count | None = None
    long_windows: CountOrZero | None = None
    lengths: (
        Annotated[tuple[Annotated[Count, Field(ge=2)], ...], Field(min_length=1), BeforeValidator(as_list)] | None
    ) = None
    tasks: Annotated[tuple[Annotated[str, one_of(*TASKS)], ...], BeforeValidator(as_list)] | None = None
    samples: CountOrZero | None = None
    tail_windows: CountOrZero | None = None
    needles: CountOrZero | None = None
    qa: Location | None = None
    questions: CountOrZero | None = None
    chats: CountOrZero | None = None
    task_folder: Location | None = None
    gates: Limits = Limits()

    def lengths_for(self, target: int, device_type: str) -> tuple[int, ...]:
        if self.lengths:
            return tuple(sorted(set(self.lengths)))
        if device_type == "cpu":
            return (min(target, CPU_MAX_LENGTH),)
        return tuple(target // part for part in (8, 4, 2, 1) if part == 1 or target // part >= CPU_MAX_LENGTH)
