"""`Request`: a recipe as the user gives it. The scaling, what is tuned and the stages may be left to be chosen."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, model_validator

from linearard_dist.config.data import AUTO_CORPORA, SYNTHETIC_CORPORA, Data
from linearard_dist.config.names import name_corpora
from linearard_dist.config.reader import RecipeSource, load, to_yaml, validate
from linearard_dist.config.rope import KEEP, RopeKeys
from linearard_dist.config.schema import Betas, Optimizer, Recipe, RunSettings, TuneKeys
from linearard_dist.config.stages import MAX_TOKENS, Stages
from linearard_dist.config.values import Count, Positive, Section, one_of
from linearard_dist.errors import InputError, suggest
from linearard_dist.runs.bucket import open_run
from linearard_dist.runs.folder import RunFolder

AUTO = "auto"
_SCALING_KEYS = ("type", "factor", "target_length")  # of `rope`. Each asks for a new scaling


def _is_auto(stages: Any) -> bool:
    return isinstance(stages, str) and stages.strip().lower() == AUTO


def _parse_stages(value: Any) -> Any:
    if _is_auto(value):
        return None
    if isinstance(value, str):
        raise ValueError(f"'{value}' is no list of stages: {suggest(value, [AUTO])}")
    return value


def _parse_target(value: Any) -> int | str:
    """A number of tokens, or a multiple of the native length, which stays text such as "4x"."""
    if multiple := re.fullmatch(r"(\d+(?:\.\d+)?) ?[x×]", str(value).strip().lower()):
        return f"{float(multiple[1]):g}x"
    return TypeAdapter(Count).validate_python(value)


class RopeRequest(RopeKeys):
    """The keys of `rope` that the user has set."""

    target_length: Annotated[int | str | None, PlainValidator(_parse_target)] = None  # type: ignore[assignment]

    @model_validator(mode="after")
    def _has_a_length(self) -> Self:
        if self.factor is None and self.target_length is None and self.type != KEEP:
            raise ValueError("give target_length, as in {target_length: 32k}, or a factor")
        return self


class OptimizerRequest(Optimizer):
    """The `optimizer` section, whose `betas` are left to the rule unless the user has set them."""

    betas: Betas | None = None  # type: ignore[assignment]

    def with_betas_or(self, betas: Betas) -> Optimizer:
        """Return the section of a recipe, with these `betas` unless it has its own."""
        return Optimizer.model_validate(self.model_dump() | {"betas": self.betas or betas})


class Auto(Section):
    """The inputs of `stages: auto`."""

    tokens: Annotated[Count, Field(le=MAX_TOKENS)] = 4 * 2**20
    """The most tokens to train on. With more than a run has had, it trains on."""
    lr: Positive | None = None
    """The peak learning rate of the short stage. By default, it is measured."""
    calibrate: bool = True
    """Measure the precision, the scaling, the relations' weights and the learning rate on the model."""


class Request(RunSettings):
    """What every command and launcher is given. In `rope` and `tune`, None means that the user has not set the key."""

    rope: RopeRequest
    """The target length, and any part of the scaling that is not to be chosen. A repair needs neither."""
    sliding_window: Annotated[str, one_of("keep", "remove")] | None = None  # type: ignore[assignment]
    optimizer: OptimizerRequest = OptimizerRequest()
    tune: TuneKeys = TuneKeys()
    """Which weights are trained."""
    stages: Annotated[Stages | None, BeforeValidator(_parse_stages)]
    """A list of stages, or `auto`, which is stored as None."""
    auto: Auto | None = None
    """The inputs of `stages: auto`."""

    @classmethod
    def expand_shorthand(cls, given: Any) -> Any:
        """A teacher with no length or scaling means a repair. `stages: auto` repeats a small corpus by default."""
        if not isinstance(given, dict):
            return given
        keys = dict(given)
        rope = keys.get("rope") or {}
        if keys.get("teacher") and isinstance(rope, dict) and all(rope.get(key) is None for key in _SCALING_KEYS):
            keys["rope"] = rope | {"type": KEEP}
        data = keys.get("data")
        if _is_auto(keys.get("stages")) and isinstance(data, dict) and data.get("repeat") is None:
            keys["data"] = data | {"repeat": True}
        return keys

    @model_validator(mode="after")
    def _auto_is_consistent(self) -> Self:
        if self.auto and not self.has_auto_stages:
            raise ValueError("auto: these keys go with `stages: auto`")
        for name in self.data.corpora:
            if self.has_auto_stages and name in AUTO_CORPORA:
                raise ValueError(f"data.corpora.{name}: the automatic recipe uses this name: choose another")
        return self

    @property
    def has_auto_stages(self) -> bool:
        """Whether the rule writes the stages."""
        return self.stages is None

    @property
    def is_complete(self) -> bool:
        """Whether it leaves nothing to choose, so that `to_recipe()` needs no arguments."""
        is_relative = isinstance(self.rope.target_length, str)
        return not self.has_auto_stages and self.rope.factor is not None and not is_relative

    def to_recipe(self, **choices: Any) -> Recipe:
        """Return the recipe with these sections in place of the request's. Other unset keys take their defaults."""
        return validate(Recipe, self.model_dump(exclude={"auto"}, exclude_none=True) | choices)


def load_request(source: RecipeSource, overrides: Sequence[str] = ()) -> Request:
    """Read a YAML file, a built-in recipe or a dict of keys, with `key=value` overrides. Raises InputError.

    A run's own recipe.yaml or request.yaml, in a folder or a bucket, means that run wherever it is now. Only an
    override sets another `output`.
    """
    if isinstance(source, Mapping):
        return load(Request, source, overrides)
    folder, name = os.path.split(source)
    run = open_run(folder) if name in ("recipe.yaml", "request.yaml") else None
    if run is None or not run.is_run():
        return load(Request, source, overrides)
    quoted_location = json.dumps(run.location, ensure_ascii=False)
    request = load(Request, run.path / name, [f"output={quoted_location}", *overrides])
    return _with_synthetic_files_of(run, request)


def _with_synthetic_files_of(run: RunFolder, request: Request) -> Request:
    """Point the synthetic corpora to the run's own files. It has none if its recipe was copied from another run."""
    corpora = dict(request.data.corpora)
    for name in corpora.keys() & SYNTHETIC_CORPORA:
        path = run.synthetic.absolute() / Path(corpora[name].source[0]).name
        if path.name in run.sizes(run.synthetic):
            corpora[name] = corpora[name].model_copy(update={"source": (run.address(path), *corpora[name].source[1:])})
    return request.model_copy(update={"data": Data(corpora=corpora)})


def dump_request(request: Request) -> str:
    """The request as YAML that reads back the same."""
    tree = request.model_dump(mode="json", exclude_none=True)
    return to_yaml({"stages": AUTO} | tree)


def extend_keys(
    model: str | os.PathLike[str],
    to: int | str | None,
    teacher: str | os.PathLike[str] | None,
    data: Sequence[str],
    tokens: int | str | None,
    output: str | os.PathLike[str] | None,
) -> dict[str, Any]:
    """Return the recipe keys that the arguments of `linearard extend` stand for."""
    if to is None and not teacher:
        raise InputError("--to: give the length to reach, such as 32k. Or, to repair a scaled model, give --teacher")
    suffix = "repaired" if to is None else to
    default_name = re.sub(r"[^\w.-]+", "-", f"{Path(model).resolve().name}-{suffix}")
    return {
        "model": model,
        "teacher": teacher,
        "output": output or Path("runs", default_name),
        "rope": {"target_length": to},
        "stages": AUTO,
        "auto": None if tokens is None else {"tokens": tokens},
        "data": {"corpora": {name: {"source": source} for name, source in name_corpora(data).items()}},
    }
