"""`linearard eval`: measure a run, or any Hugging Face model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from linearard_dist.config.evaluation import Eval
from linearard_dist.config.reader import validate
from linearard_dist.data.tokens import Vocabulary
from linearard_dist.errors import InputError
from linearard_dist.evaluation import results
from linearard_dist.evaluation.measure import Subject, measure, run_subjects
from linearard_dist.evaluation.report import write_report
from linearard_dist.evaluation.suite import size_suite
from linearard_dist.evaluation.table import summary
from linearard_dist.evaluation.text import held_out_text
from linearard_dist.models import hub, rope
from linearard_dist.models.spec import count_parameters, read_spec
from linearard_dist.planning.memory import GIB
from linearard_dist.planning.plan import USABLE_SHARE, Hardware
from linearard_dist.runs.folder import RunFolder


@dataclass(frozen=True)
class Target:
    """What the command line names."""

    subjects: dict[str, Subject]  # the one in question comes last
    native_length: int
    target_length: int
    run: RunFolder | None  # that made the model
    output: RunFolder

    @property
    def main(self) -> Subject:
        return list(self.subjects.values())[-1]


def find_target(model: str, teacher: str | None, output: Path | None, trust_remote_code: bool) -> Target:
    run = RunFolder(Path(model).expanduser())
    if output and output.resolve() != run.path.resolve() and RunFolder(output).manifest.exists():
        raise InputError(f"--output: {output} holds another run: choose another folder")
    if run.manifest.exists():
        if teacher:
            raise InputError("--teacher: a run's teacher is its base model: leave the option out")
        if not run.model.exists():
            raise InputError(f"{run.path} has no model yet: finish the run, or evaluate what `linearard export` writes")
        recipe = run.read_recipe()
        spec = read_spec(recipe)
        return Target(
            run_subjects(recipe, spec, run), spec.native_length, spec.target_length, run, RunFolder(output or run.path)
        )
    config = hub.read_config(model, trust_remote_code).get_text_config()
    native = length = rope.native_length(config)
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "dynamic":
        length = round(native * config.rope_parameters["factor"])
    subjects = {}
    if teacher:
        native = min(rope.native_length(hub.read_config(teacher, trust_remote_code).get_text_config()), length)
        subjects["teacher"] = Subject(teacher, None, native, trust_remote_code)
    subjects["model"] = Subject(model, None, None, trust_remote_code)
    path = Path(model).resolve()
    name = "-".join(path.parts[-2:] if path.is_dir() else model.split("/"))
    parent = RunFolder(path.parent)
    is_export = parent.manifest.exists() and re.fullmatch(r"model(-step-\d+)?", path.name)
    return Target(subjects, native, length, parent if is_export else None, RunFolder(output or f"runs/eval-{name}"))


def local_machine() -> tuple[Hardware, torch.dtype, str]:
    """(hardware, dtype, where to load a model). A model that is too large for one GPU is spread over all."""
    hardware = Hardware.of(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    return (
        hardware,
        torch.bfloat16 if hardware.bf16 else torch.float32,
        "auto" if hardware.device_type == "cuda" else "cpu",
    )


def evaluate(target: Target, overrides: Sequence[str], sources: Sequence[str], column: str | None) -> None:
    run, main, output = target.run, target.main, target.output
    wanted = run.read_recipe().eval.model_dump() if run else {}
    settings = validate(Eval, wanted, overrides)
    hardware, dtype, placement = local_machine()
    config = hub.read_config(main.source, main.trust_remote_code)
    parameters = count_parameters(config, main.trust_remote_code)
    suite = size_suite(settings, target.native_length, target.target_length, hardware.device_type, parameters)
    if suite.long_len > target.target_length and not getattr(config.get_text_config(), "rope_parameters", None):
        raise InputError(f"lengths: this model has no RoPE, and takes at most {target.target_length:,} tokens")

    tokenizer = hub.load_tokenizer(main.source, main.trust_remote_code)
    vocab_size = config.get_text_config().vocab_size
    text = held_out_text(run, sources, column, tokenizer, vocab_size, suite.text_tokens)
    suite = suite.fitted(len(text))

    output.create()
    found, bos = results.new(suite, text), Vocabulary.of(tokenizer, vocab_size).bos
    budget = hardware.gib * USABLE_SHARE * GIB * max(torch.cuda.device_count(), 1)
    for name, subject in target.subjects.items():
        print(f"Evaluating the {results.LABELS[name]}", flush=True)
        records = measure(subject.load(dtype, placement), tokenizer, text, bos, suite, subject.window, budget)
        results.add(found, name, records)
    results.write(output.evaluation, found)
    write_report([output.path], output.report)
    print(summary(found), f"Report: {output.report}", sep="\n")
