"""Write the model card (README.md) of an exported model or adapter, from the template model_card.md.j2."""

import collections
import html
import re
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData
from tabulate import tabulate

from linearard_dist.config.data import SYNTHETIC_CORPORA
from linearard_dist.config.schema import Recipe
from linearard_dist.data.mixture import choose_corpora
from linearard_dist.data.samples import sample_lengths
from linearard_dist.models import hub, runtimes
from linearard_dist.models.spec import ModelSpec
from linearard_dist.runs import atomic, gate_format

TEMPLATE = Path(__file__).with_name("model_card.md.j2")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", re.ASCII)
_INHERITED_KEYS = ("license", "license_name", "license_link", "language")
# An underscore inside a word is not markup. A colon is, where it would turn a URL into a link.
_MARKUP = re.compile(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")
_SHOWN_RECIPE_KEYS = {"seed", "sliding_window", "rope", "tune", "optimizer", "stages"}  # none of them holds a path


def write_card(
    folder: Path, recipe: Recipe, spec: ModelSpec, step: int, evaluation: dict[str, Any] | None = None
) -> None:
    """Write or replace README.md in an export folder.

    Args:
        folder: The export. It is described as an adapter if it holds adapter_config.json.
        recipe: The resolved recipe of the run.
        spec: Its `student_config` must be the config in `folder`.
        step: The training step of the exported weights.
        evaluation: The content of the eval.json of exactly these weights, if they were evaluated.
    """
    inherited = {key: value for key, value in hub.card_data(recipe.model).items() if key in _INHERITED_KEYS}
    metadata = ModelCardData(library_name="transformers", tags=["linearard", "long-context"], **inherited)
    if _HUB_ID.fullmatch(recipe.model) and not Path(recipe.model).is_dir():
        metadata.base_model = hub.repository(recipe.model)
        base_name = recipe.model
    else:
        base_name = Path(recipe.model).name
    shown_recipe = recipe.model_dump(mode="json", include=_SHOWN_RECIPE_KEYS, exclude_defaults=True)
    card = ModelCard.from_template(
        metadata,
        template_str=TEMPLATE.read_text(encoding="utf-8"),
        base_name=_escape(base_name),
        teacher_name=_escape(public_name(recipe.teacher)) if recipe.teacher else None,
        recipe=recipe,
        spec=spec,
        step=step,
        evaluation=_evaluation_section(evaluation) if evaluation else None,
        is_adapter=(folder / "adapter_config.json").exists(),
        caveats=runtimes.caveats(spec.student_config),
        unable=runtimes.unable_to_run(spec.student_config),
        corpus_lines=_corpus_lines(recipe),
        recipe_yaml=yaml.safe_dump(shown_recipe, sort_keys=False, default_flow_style=None, width=110),
    )
    atomic.write_text(folder / "README.md", str(card))


def _escape(text: str) -> str:
    """Return Markdown that renders as `text` on one line. The template escapes nothing: users' text must pass here."""
    escaped = _MARKUP.sub(r"\\\g<0>", gate_format.one_line(text))
    return html.escape(escaped, quote=False)


def _corpus_lines(recipe: Recipe) -> list[str]:
    tokens = collections.Counter[str]()
    for name, length in zip(choose_corpora(recipe), sample_lengths(recipe.stages).tolist(), strict=True):
        tokens[name] += length
    lines = []
    for name, count in tokens.most_common():
        sources = ", ".join(public_name(source) for source in recipe.data.corpora[name].source)
        origin = "generated for this run" if name in SYNTHETIC_CORPORA else _escape(sources)
        lines.append(f"{_escape(name)}: {origin}, {count / recipe.tokens:.1%} of the tokens")
    return lines


def public_name(source: str) -> str:
    """Return a model's or a corpus's name without the local path, which is private."""
    is_on_hub = _HUB_ID.fullmatch(source) and not Path(source).exists()
    return source if is_on_hub else Path(source).name


def _evaluation_section(evaluation: dict[str, Any]) -> dict[str, Any]:
    rows = []
    for row in gate_format.rows(evaluation["gates"]):
        cells = (row.label, row.original, row.untrained, row.result, row.value, row.interval, row.limit, row.outcome)
        rows.append([_escape(cell) for cell in cells])
    headers = ("gate", "original", "untrained", "this model", "value", "95% interval", "limit", "outcome")
    return {
        "headline": gate_format.headline(evaluation),
        "summary": _escape(gate_format.summary(evaluation)),
        "legend": gate_format.legend(evaluation),
        "gate_table": tabulate(rows, headers, tablefmt="github", disable_numparse=True),
        "descriptions": gate_format.descriptions(evaluation["gates"]),
        "precision": evaluation["precision"],
        "weights_hash": evaluation["weights"],
        "data_lines": [_escape(line) for line in gate_format.data_lines(evaluation)],
    }
