"""Field types that take values as people type them."""

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from linearard_dist.errors import suggest

LARGEST = 1e30  # leaves room to compute with a number in fp32


class Section(BaseModel):
    """A part of the recipe: immutable, and strict about its keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        given = cls.expand_shorthand(given)
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}': {suggest(str(key), cls.model_fields)}")
        return {key: value for key, value in given.items() if value is not None}  # an empty value means the default

    @classmethod
    def expand_shorthand(cls, given: Any) -> Any:
        return given


def one_of(*choices: str) -> BeforeValidator:
    def match(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            raise ValueError(f"unknown value '{value}': {suggest(word, choices)}")
        return word

    return BeforeValidator(match)


def whole_number(value: Any) -> Any:
    """32k and 32,768 are both 32768. Anything unclear is left for pydantic to refuse."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(r"[1-9]\d{0,2}([,_ ]\d{3})+", text):
        return int(re.sub(r"\D", "", text))
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise ValueError(f"'{value}' could be a decimal or have a thousands separator: write the digits alone")
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([km])", text):
        return float(match[1]) * (1024 if match[2] == "k" else 1024**2)
    return float(text) if re.fullmatch(r"\d+(\.\d+)?e\+?\d+", text) else text


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Count = Annotated[int, Field(ge=1), BeforeValidator(whole_number)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(whole_number)]
Positive = Annotated[float, Field(gt=0, le=LARGEST)]
Weight = Annotated[float, Field(ge=0, le=LARGEST)]
Share = Annotated[float, Field(ge=0, le=1)]
Location = Annotated[str, Field(min_length=1), AfterValidator(os.path.expanduser)]
Locations = Annotated[tuple[Location, ...], Field(min_length=1), BeforeValidator(as_list)]
