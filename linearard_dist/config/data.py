"""The recipe's keys for text: where it comes from, and the aids that are written into samples."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from linearard_dist.config.values import Count, Locations, Positive, Section, Share, Weight, as_list


def _by_name(given: Any) -> Any:
    return given if isinstance(given, dict) else dict.fromkeys(map(str, as_list(given)))


# Which corpora a batch draws from. One with no weight here has its weight in `data.corpora`.
Mixture = Annotated[dict[str, Positive | None], Field(min_length=1), BeforeValidator(_by_name)]


class Data(Section):
    source: Locations
    validation: Locations | None = None
    column: str | None = None
    encoding: str | None = None
    subset: str | None = None
    split: str = "train"
    validation_split: str = "validation"
    repeat: bool = False


class Skip(Section):
    share: Share = 0.5
    gaps: Count = 2

    @classmethod
    def expand_shorthand(cls, given: Any) -> Any:
        return {"share": given} if isinstance(given, str | float | int) else given


class Echo(Section):
    per_4k: Weight = 24.0
    min_len: Count = 8
    max_len: Count = 24
    lookalikes: Count = 1
    weight: Weight = 1.0

    @classmethod
    def expand_shorthand(cls, given: Any) -> Any:
        return {"per_4k": given} if isinstance(given, str | float | int) else given

    @model_validator(mode="after")
    def _lengths_in_order(self) -> Self:
        if self.min_len > self.max_len:
            raise ValueError(f"min_len ({self.min_len}) must not exceed max_len ({self.max_len})")
        return self
