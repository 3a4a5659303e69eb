"""The recipe's `eval` section."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from linearard_dist.config.values import Count, CountOrZero, Section, as_list, one_of

NEEDLE_TASKS = ("single", "multi_key", "multi_value", "multi_query")
TASKS = (*NEEDLE_TASKS, "variable_tracking", "common_words", "frequent_words")


class Eval(Section):
    """What is left unset is sized to the machine and the model."""

    enabled: bool = True
    seed: CountOrZero = 0
    short_len: Annotated[Count, Field(ge=2)] | None = None
    short_windows: Count | None = None
    long_windows: CountOrZero | None = None
    lengths: (
        Annotated[tuple[Annotated[Count, Field(ge=2)], ...], Field(min_length=1), BeforeValidator(as_list)] | None
    ) = None
    tasks: Annotated[tuple[Annotated[str, one_of(*TASKS)], ...], BeforeValidator(as_list)] | None = None
    samples: CountOrZero | None = None
