"""`linearard eval`: measure a run, or any Hugging Face model."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from linearard_dist.config.evaluation import Eval
from linearard_dist.config.reader import validate
from linearard_dist.data.sources import seen_from
from linearard_dist.errors import InputError
from linearard_dist.evaluation import results
from linearard_dist.evaluation.eval_data import load_eval_data
from linearard_dist.evaluation.evaluator import Evaluator
from linearard_dist.evaluation.models import EvaluatedModel, Machine, models_of_run
from linearard_dist.evaluation.next_step import train_on_advice
from linearard_dist.evaluation.report import publish
from linearard_dist.evaluation.suite import Suite
from linearard_dist.models import hub, rope
from linearard_dist.models.spec import read_student_spec
from linearard_dist.runs import eval_files, token_cache
from linearard_dist.runs.base_model import check_teacher
from linearard_dist.runs.folder import RunFolder


@dataclass(frozen=True)
class Target:
    """What is to be evaluated, and where the results go."""

    models: dict[str, EvaluatedModel]  # the one in question comes last
    native_length: int
    target_length: int
    run: RunFolder | None  # that made the model
    output: RunFolder

    @property
    def main(self) -> EvaluatedModel:
        return list(self.models.values())[-1]

    @property
    def precision(self) -> str:
        """A run's model is judged as its job judged it: calibration may have found that it needs fp32."""
        return self.run.read_recipe().precision if self.run else "auto"


def run_target(run: RunFolder, output: RunFolder, teacher: str | None = None) -> Target:
    """Return the target for a run's result, beside its original and its untrained student.

    `teacher` says where the original of a repair is now, if it has moved.
    """
    recipe = run.read_recipe()
    if teacher and not recipe.is_repair:
        raise InputError("--teacher: a run is compared with its own original: leave the option out")
    if teacher:
        recipe = recipe.model_copy(update={"teacher": teacher})
    if recipe.is_repair:
        try:
            check_teacher(run, recipe)
        except InputError as error:
            raise InputError(f"{error}. If the original has moved, name it with --teacher") from None
    if not run.model.exists():
        raise InputError(f"{run.location} has no model yet: finish the run, or evaluate what `linearard export` writes")
    spec = read_student_spec(recipe)
    return Target(models_of_run(recipe, spec, run), spec.native_length, spec.target_length, run, output)


def model_target(model: str, teacher: str | None, output: RunFolder | None, trust_remote_code: bool) -> Target:
    """Return the target for a Hugging Face folder or a Hub model. By default, the results go under runs/."""
    config = hub.read_config(model, trust_remote_code).get_text_config()
    length = rope.stated_length(config)
    native = min(rope.native_length(config), length)
    models = {}
    if teacher:
        original = hub.read_config(teacher, trust_remote_code).get_text_config()
        length = rope.length_beside(config, original)
        native = min(rope.trained_length(original), length)
        models["teacher"] = EvaluatedModel(teacher, None, native, trust_remote_code)
    models["model"] = EvaluatedModel(model, None, None, trust_remote_code)
    path = Path(model).resolve()
    name = "-".join(path.parts[-2:] if path.is_dir() else model.split("/"))
    parent = RunFolder(path.parent)
    is_export = parent.manifest.exists() and re.fullmatch(r"model(-step-\d+)?", path.name)
    return Target(models, native, length, parent if is_export else None, output or RunFolder(f"runs/eval-{name}"))


def evaluate(target: Target, overrides: Sequence[str], sources: Sequence[str], column: str | None) -> results.Results:
    """Judge `target` with the settings of the run that made it, if one did, and with the `key=value` overrides."""
    run = target.run
    if run is None:
        return judge(target, validate(Eval, {}, overrides), sources, column)
    recipe = run.read_recipe()
    locate = functools.partial(seen_from, Path(token_cache.read_manifest(run).directory or ""))
    keys = recipe.eval.model_dump() | eval_files.located(run, recipe.eval, locate)
    if recipe.eval.task_folder:
        keys["task_folder"] = locate(recipe.eval.task_folder)
    return judge(target, validate(Eval, keys, overrides), sources, column, reuse=[run.path], gib=recipe.memory.gib)


def judge(
    target: Target,
    settings: Eval,
    sources: Sequence[str] = (),
    column: str | None = None,
    *,
    reuse: Sequence[Path] = (),
    gib: float | None = None,
) -> results.Results:
    """Evaluate on this machine, write eval.json and the report, and return the content of eval.json.

    Args:
        target: the models, and the folder for the results.
        settings: the `eval` section.
        sources: further held-out text, each as "[NAME=]SOURCE".
        column: the column of `sources` to read.
        reuse: folders whose records of the same model, suite and data are kept, the teacher's above all.
        gib: the memory to use on each GPU.
    """
    main = target.main
    machine = Machine.local(gib, target.precision)
    config = main.read_config().get_text_config()
    suite = Suite.of(settings, target.native_length, target.target_length, machine.device_type)
    if suite.longest > target.target_length and not getattr(config, "rope_parameters", None):
        raise InputError(f"lengths: this model has no RoPE, and takes at most {target.target_length:,} tokens")
    tokenizer = hub.load_tokenizer(main.source, main.trust_remote_code)
    data = load_eval_data(settings, suite, tokenizer, config.vocab_size, target.run, sources, column)

    target.output.create()
    models = {role: model for role, model in target.models.items() if role != "untrained" or settings.untrained}
    evaluator = Evaluator(suite, data, settings.gates, machine)
    evaluation = evaluator.evaluate(models, target.output.path, reuse, remedy=train_on_advice(target.run))
    assert evaluation
    publish(target.output, evaluation, settings.show_text)
    return evaluation
