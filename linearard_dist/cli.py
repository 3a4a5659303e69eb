"""The `linearard` command. Each subcommand imports what it needs when it runs, so that --help is instant."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from linearard_dist import __version__
from linearard_dist.errors import InputError, JobError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

RecipeName = Annotated[str, Argument(help="A YAML file, or a name from `linearard recipes`.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as stages.0.steps=3.")]


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Extend a RoPE language model's context, and repair it by distillation."""
    if version:
        print(__version__)


@app.command()
def train(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Run a recipe on this machine, or resume it."""
    from linearard_dist.config.reader import load_recipe

    loaded = load_recipe(recipe, overrides or ())
    from linearard_dist.launchers import local

    local.train(loaded)


@app.command()
def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpus: Annotated[int | None, Option(min=1, max=4096, help="Propose a layout for this many GPUs.")] = None,
    gpu_gib: Annotated[float, Option(min=1, help="The memory of each GPU.")] = 80,
) -> None:
    """Check a recipe and show what it would do. Needs no GPU or weights."""
    from linearard_dist.config.reader import load_recipe

    loaded = load_recipe(recipe, overrides or ())
    from linearard_dist.models.spec import read_spec
    from linearard_dist.parallel import layout
    from linearard_dist.planning import describe, proposal
    from linearard_dist.planning.plan import Hardware, make_plan

    hardware = Hardware("cuda", gpu_gib, bf16=True)
    if gpus:
        print(f"Proposed for {gpus} GPUs of {gpu_gib:g} GiB:\n")
        print(describe.details(proposal.propose(loaded, gpus, hardware, read_spec(loaded))))
    else:
        print(describe.details(make_plan(loaded, layout.wanted_size(loaded.parallel, 1), hardware)))


@app.command("eval")
def evaluate(
    model: Annotated[str, Argument(help="A run folder, a Hugging Face folder or a Hub id.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as samples=50.")] = None,
    teacher: Annotated[str | None, Option(help="The model to compare with.")] = None,
    data: Annotated[list[str] | None, Option(help="Held-out text. Default: the run's, or Python's manual.")] = None,
    column: Annotated[str | None, Option(help="The column of --data to read.")] = None,
    output: Annotated[Path | None, Option(help="Default: the run, or a folder under runs/.")] = None,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Let the model run its own code.")] = False,
    official: Annotated[bool, Option("--official", help="Run RULER and the paper's short set in lm-eval.")] = False,
    short_tasks: Annotated[str | None, Option(help="With --official: other tasks, separated by commas.")] = None,
    long_tasks: Annotated[str | None, Option(help="With --official: tasks in place of RULER.")] = None,
    task_folder: Annotated[Path | None, Option(help="With --official: your own lm-eval tasks.", exists=True)] = None,
) -> None:
    """Measure short text, long text and retrieval, and write a report."""
    from linearard_dist.config.evaluation import Eval
    from linearard_dist.config.reader import validate

    overrides = [override.removeprefix("eval.") for override in overrides or ()]
    settings = validate(Eval, {}, overrides)
    if not official and (short_tasks, long_tasks, task_folder) != (None, None, None):
        raise InputError("--short-tasks, --long-tasks and --task-folder go with --official")
    from linearard_dist.evaluation import command

    target = command.find_target(model, teacher, output, trust_remote_code)
    if not official:
        command.evaluate(target, overrides, data or (), column)
        return
    from linearard_dist.evaluation.official import LONG_TASKS, SHORT_TASKS, evaluate_official

    short, long = (
        default if given is None else given.replace(",", " ").split()
        for given, default in ((short_tasks, SHORT_TASKS), (long_tasks, LONG_TASKS))
    )
    evaluate_official(target, short, long, settings.lengths, settings.samples, task_folder)


@app.command()
def report(
    runs: Annotated[list[Path], Argument(help="Folders that hold an eval.json.")],
    output: Annotated[Path, Option(help="The page to write.")] = Path("report.html"),
) -> None:
    """Compare evaluated runs on one page."""
    from linearard_dist.evaluation.report import write_report

    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise InputError(f"--output: {output} should be a file name that ends in .html")
    write_report(runs, output)
    print(f"Report: {output}")


@app.command()
def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    step: Annotated[int | None, Option(help="The checkpoint to use. Default: the latest.")] = None,
    output: Annotated[Path | None, Option(help="Default: a new folder in the run.")] = None,
    adapter: Annotated[bool, Option("--adapter", help="Write the LoRA adapter, not a merged model.")] = False,
    base: Annotated[str | None, Option(help="Where the base model is now, if it has moved.")] = None,
) -> None:
    """Write a model or a LoRA adapter from a checkpoint."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # saving imports DeepSpeed, which warns if it finds no GPU
    from linearard_dist.runs.export import export_run
    from linearard_dist.runs.folder import RunFolder

    print(f"Written to {export_run(RunFolder(run), step, output, adapter, base)}")


@app.command()
def recipes(name: Annotated[str | None, Argument(help="Print this one, to copy and edit.")] = None) -> None:
    """List the built-in recipes."""
    from linearard_dist.config.reader import built_in_names, recipe_text

    if name:
        print(recipe_text(name), end="")
        return
    for known in built_in_names():
        print(f"{known:<22}{recipe_text(known).splitlines()[0].removeprefix('# ')}")


def main() -> None:
    try:
        app(prog_name="linearard")
    except (JobError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
