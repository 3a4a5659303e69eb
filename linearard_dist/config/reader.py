"""From a YAML file or a built-in name, plus `key=value` overrides, to a checked recipe."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from linearard_dist.config.schema import Recipe
from linearard_dist.config.values import Section
from linearard_dist.errors import InputError, first_line, suggest

BUILT_IN = Path(__file__).parent.parent / "recipes"
MAX_BYTES = 256 * 1024
MAX_VALUES = 100_000
MAX_COMPLAINTS = 5

S = TypeVar("S", bound=Section)


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.yaml"))


def load_recipe(source: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    tree = _parse(recipe_text(source), str(source))
    if not isinstance(tree, dict):
        raise InputError(f"{source}: a recipe is a YAML mapping with model, output, rope, data and stages")
    return validate(Recipe, tree, overrides)


def validate(section: type[S], tree: dict[str, Any], overrides: Sequence[str] = ()) -> S:
    """Apply the overrides to `tree`, in place, and check the result."""
    for override in overrides:
        _apply(tree, override)
    try:
        return section.model_validate(tree)
    except pydantic.ValidationError as error:
        # A list whose only item is wrong is also reported as too short; that complaint would mislead.
        problems = [problem for problem in error.errors() if problem["type"] != "too_short"] or error.errors()
        raise InputError("\n".join(map(_complaint, problems[:MAX_COMPLAINTS]))) from None


def dump_recipe(recipe: Recipe) -> str:
    return yaml.safe_dump(recipe.model_dump(mode="json", exclude_none=True), sort_keys=False, default_flow_style=None)


def _complaint(problem: Any) -> str:
    where = ".".join(map(str, problem["loc"])) or "recipe"
    if problem["type"] == "missing":
        return f"{where}: this key is required"
    if problem["type"] == "value_error":
        return f"{where}: {problem['ctx']['error']}"
    expected = {"model_type": "should be a mapping, as in {key: value}", "tuple_type": "should be a list"}
    message = expected.get(problem["type"], problem["msg"].removeprefix("Input "))
    return f"{where}: {message}, got {str(problem['input'])[:80]!r}"


def _locate(source: str) -> Path:
    for path in (Path(source).expanduser(), BUILT_IN / f"{source.lower()}.yaml"):
        if path.exists() and not path.is_dir():
            return path
    raise InputError(f"{source}: no such recipe file or built-in recipe: {suggest(source, built_in_names())}")


def recipe_text(source: str | Path) -> str:
    path = _locate(str(source))
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise InputError(f"{path}: a recipe may take at most {MAX_BYTES // 1024} KiB. Is this the right file?")
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 or UTF-16 text: save it as UTF-8") from None


def _parse(text: str, origin: str) -> Any:
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        return None if root is None else _plain(root, iter(range(MAX_VALUES)), origin)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(f"{origin}, line {line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: not valid YAML: {first_line(error)}") from None
    except RecursionError:
        raise InputError(f"{origin}: nested too deeply for a recipe") from None


def _plain(node: yaml.Node, allowance: Iterator[int], origin: str) -> Any:
    """Dicts, lists and strings. The schema converts scalars, since YAML's own guesses misread 2e-5, 010 and `no`."""
    if next(allowance, None) is None:
        raise InputError(f"{origin}: a recipe may hold at most {MAX_VALUES:,} values, with its aliases expanded")
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, allowance, origin) for item in node.value]
    inherited: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key_node, value_node in node.value:
        key, value = str(_plain(key_node, allowance, origin)), _plain(value_node, allowance, origin)
        previous = next(reversed(own), None)
        if key == "<<" and isinstance(value, dict):
            inherited |= value
        elif value is None and re.fullmatch(r"\d{3}", key) and previous and isinstance(own[previous], str):
            own[previous] += f",{key}"  # {seq_len: 32,768} reads as two entries
        elif key in own:
            raise InputError(f"{origin}, line {key_node.start_mark.line + 1}: '{key}' is given twice: remove one")
        else:
            own[key] = value
    return inherited | own


def _apply(tree: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    keys = dotted.strip().split(".")
    if not equals or not all(keys):
        raise InputError(f"'{override}' is not an override: write key=value, as in stages.0.steps=3")
    structured = text.lstrip()[:1] in ("[", "{", '"', "'") or text.strip() in ("", "null")
    value = _parse(text, dotted) if structured else text.strip()
    parent: Any = tree
    for depth, key in enumerate(keys):
        slot: int | str = key
        if isinstance(parent, list):
            if not key.isdecimal() or int(key) >= len(parent):
                raise InputError(f"{dotted}: {'.'.join(keys[:depth])} has {len(parent)} entries, numbered from 0")
            slot = int(key)
        elif not isinstance(parent, dict):
            raise InputError(f"{dotted}: {'.'.join(keys[:depth])} is a single value: set it as a whole")
        if depth == len(keys) - 1:
            parent[slot] = value
        elif isinstance(parent, dict) and parent.get(slot) is None:
            parent[slot] = {}
        parent = parent[slot]
