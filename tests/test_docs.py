"""The manual agrees with the config schema, and its links lead somewhere."""

import ast
import inspect
import itertools
import re
import textwrap
import typing
from pathlib import Path

import pytest
import yaml
from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from linearard_dist.config.data import Corpus, Data, DataKeys
from linearard_dist.config.evaluation import SIZES
from linearard_dist.config.schema import Recipe
from linearard_dist.config.stages import BatchSpec, Echo, Stage
from linearard_dist.config.values import Section
from linearard_dist.extend.request import Request
from linearard_dist.models import runtimes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
KEY_TABLE_HEADER = "| key | default | meaning |"


def sections_in(annotation):
    """The config sections that a type annotation mentions."""
    if inspect.isclass(annotation) and issubclass(annotation, Section):
        return [annotation]
    return [section for argument in typing.get_args(annotation) for section in sections_in(argument)]


def written_fields(section):
    """A section's fields as users write them, with the shorthands that are translated before validation."""
    if section is Data:
        return DataKeys.model_fields | {"corpora": FieldInfo(annotation=dict[str, Corpus], default=None)}
    if section is Stage:
        return Stage.model_fields | {"echo": FieldInfo(annotation=Echo, default=None)}
    return section.model_fields


def fields_by_path(section, prefix=""):
    """Every field under `section` by its full path, with N for an index and NAME for a name."""
    found = {}
    for name, field in written_fields(section).items():
        path = prefix + name
        found[path] = field
        placeholder = {"stages": ".N", "data.corpora": ".NAME"}.get(path, "")
        for inner in sections_in(field.annotation):
            if inner is not BatchSpec:  # an entry of `mix` takes a stage's keys, which have their rows
                found |= fields_by_path(inner, f"{path}{placeholder}.")
    return found


def schema_fields():
    """The request's fields. Those that it leaves to the rule have their defaults from the recipe."""
    fields = fields_by_path(Request)
    for path, field in fields_by_path(Recipe).items():
        if path.startswith(("rope.", "tune.", "optimizer.")) and not field.is_required():
            fields[path] = field
    return fields


def prose(page):
    """A page's text without its code blocks."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def key_rows():
    """(key, default) for each row of every key table."""
    rows = []
    for page in PAGES:
        for table in prose(page).split(f"{KEY_TABLE_HEADER}\n")[1:]:
            for line in itertools.takewhile(lambda line: line.startswith("|"), table.splitlines()[1:]):
                key, default = line.split("|")[1:3]
                rows.append((key.strip(" `"), default.strip()))
    return rows


def states_default(cell, field):
    """Whether a cell says `required`, gives the default as YAML in backticks, or describes a derived one in words."""
    if field.is_required() or cell == "required":
        return field.is_required() and cell == "required"
    default = field.get_default(call_default_factory=True)
    literal = re.fullmatch(r"`([^`]+)`|([\d.]+|true|false)", cell)
    if default is None or literal is None:
        return default is None and literal is None
    value = yaml.load(literal[1] or literal[2], yaml.BaseLoader)  # scalars stay text, as in the recipe reader
    return TypeAdapter(field.rebuild_annotation()).validate_python(value) == default


def test_every_key_has_one_row_and_every_row_is_a_key():
    assert sorted(key for key, _ in key_rows()) == sorted(schema_fields())


def test_every_stated_default_is_the_schemas():
    fields = schema_fields()
    assert [(key, cell) for key, cell in key_rows() if key in fields and not states_default(cell, fields[key])] == []


def test_the_evaluations_sizes_are_stated_for_both_devices():
    cells = dict(key_rows())
    for name, size in SIZES.items():
        assert cells[f"eval.{name}"] == f"{size.gpu:,}, or {size.cpu:,} on a CPU"


@pytest.mark.parametrize(
    ("key", "cell"),
    [
        ("stages.N.skip.share", "`0.85`"),
        ("stages.N.skip.share", "derived"),
        ("stages.N.skip.share", "required"),
        ("stages.N.lr", "`1e-4`"),
        ("stages.N.echo.min_len", "8"),
        ("rope.type", "`llama3`"),
        ("auto.tokens", "`4,000,000`"),
    ],
)
def test_a_wrong_default_would_be_seen(key, cell):
    assert not states_default(cell, schema_fields()[key])


def described_fields(section):
    """The fields that have a docstring in the body of this class."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(section))).body
    return {
        statement.target.id
        for statement, following in itertools.pairwise(definition.body)
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def test_every_field_is_described_where_it_is_first_declared():
    sections = {Request, Recipe, DataKeys}
    for root in (Request, Recipe):
        for field in fields_by_path(root).values():
            sections.update(sections_in(field.annotation))

    undescribed = set()
    for section in sections:
        for name in section.model_fields:
            first = next(base for base in reversed(section.__mro__) if name in inspect.get_annotations(base))
            if name not in described_fields(first):
                undescribed.add(f"{first.__name__}.{name}")
    assert undescribed == set()


def test_the_table_of_runtimes_is_the_codes():
    assert runtimes.table() in (ROOT / "docs/runs.md").read_text()


def anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_a_broken_link_would_be_seen(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## The `skip` key\n```sh\n# comment\n```\n[a](#the-skip-key) [b](page.md#comment) [c](gone.md)\n")
    assert broken_links(page) == ["page.md#comment", "gone.md"]
