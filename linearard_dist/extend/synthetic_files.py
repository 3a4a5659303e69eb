"""Writes the synthetic corpora of a recipe into its run's folder, unless an earlier start has, or a sibling run."""

import json
import logging
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from linearard_dist.config.data import AUTO_RECORDS
from linearard_dist.extend.auto_recipe import tokens_drawn
from linearard_dist.extend.sampling import SAMPLER_VERSION, SampleFunction
from linearard_dist.extend.synthetic import SyntheticGenerator
from linearard_dist.hashing import digest
from linearard_dist.planning.plan import Plan
from linearard_dist.runs import atomic, reuse

PASSES = 2  # how often training goes over what the teacher generates

log = logging.getLogger(__name__)


def write_synthetic_corpora(
    sampling: AbstractContextManager[SampleFunction], tokenizer: Any, plan: Plan, corpora: tuple[str, ...], folder: Path
) -> dict[str, Path]:
    """Return the file of each corpus that is not empty.

    Args:
        sampling: loads the teacher. It is entered only if there is text to generate.
        tokenizer: the teacher's.
        plan: says how the teacher runs, and how much text is needed.
        corpora: the names of those to write.
        folder: where to, directly in the run's folder.
    """
    recipe = plan.recipe
    length = recipe.stages[0].seq_len
    # Records cost nothing to make, and a repeated table could be learned by heart.
    amounts = {name: tokens_drawn(recipe, name) // (1 if name == AUTO_RECORDS else PASSES) for name in corpora}
    models = [reuse.model_key(model) for model in (recipe.model, recipe.teacher) if model]
    key = digest([models, _how_it_runs(plan), SAMPLER_VERSION, recipe.seed, length, amounts])
    paths = {name: folder.absolute() / f"{name}-{key[:12]}.jsonl" for name in corpora}
    is_written = all(path.exists() for path in paths.values())
    if not is_written and not _copy_from_sibling(folder.absolute().parent, list(paths.values()), key):
        with sampling as sample:
            generated = SyntheticGenerator(sample, tokenizer, length, recipe.seed).generate_all(amounts)
        for name, rows in generated.items():
            _write(paths[name], "".join(json.dumps(row) + "\n" for row in rows).encode(), key)

    usable = {}
    for name, path in paths.items():
        if path.stat().st_size:
            usable[name] = path
        else:
            log.warning("The teacher generated no usable text for %s, so the recipe goes without it", name)
    return usable


def _how_it_runs(plan: Plan) -> list[Any]:
    """What the text depends on beside the teacher's files. The recipe may change its config, too."""
    config = json.loads(plan.spec.teacher.teacher_config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    return [config, str(plan.dtype), plan.hardware.device_type]


def _copy_from_sibling(run_path: Path, paths: list[Path], key: str) -> bool:
    """Copy all files or none, since one random stream runs through them. Returns whether a sibling had them."""
    found = next(reuse.from_siblings(run_path, [path.relative_to(run_path) for path in paths], key), None)
    if found is None:
        return False
    sibling, contents = found
    log.info("Reusing the teacher's text from %s", sibling)
    for path, content in zip(paths, contents, strict=True):
        _write(path, content, key)
    return True


def _write(path: Path, content: bytes, key: str) -> None:
    with atomic.replacing(path) as staging:
        staging.write_bytes(content)
    reuse.offer(path, key)
