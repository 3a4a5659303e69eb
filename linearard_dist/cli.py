"""The `linearard` command: a thin layer over the Python API, which is imported on use so that --help is instant."""

import contextlib
import functools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import linearard_dist as ld
from linearard_dist import logs
from linearard_dist.errors import InputError, JobError, RequirementError, StoppedError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

RecipeName = Annotated[str, Argument(help="A YAML file, or a name from `linearard recipes`.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as stages.0.steps=3.")]
RunPath = Annotated[str, Argument(help="A run folder, or its URL in a bucket.")]
Require = Annotated[bool, Option("--require", help="Exit with 3 unless the model passes every gate.")]
Task = Annotated[
    list[str] | None, Option(metavar="[NAME=]FILE", help="Your own prompts with answers. May be repeated.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON, for programs.")]
Gpus = Annotated[int | None, Option(min=1, max=4096, help="Propose a layout for this many GPUs.")]
GpusPerNode = Annotated[int, Option(min=1, help="How many of them share a node.")]
GpuGib = Annotated[float, Option(min=1, help="The memory of each GPU.")]


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """A job that Ctrl-C has stopped says where, and exits as on any other request to stop."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        raise StoppedError(str(interrupt) or "Stopped on request.") from None


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """Extend a RoPE language model's context, and repair it by distillation."""
    if version:
        print(ld.__version__)


def _check_ready(ready: bool | None, evaluation: dict[str, Any] | None) -> None:
    if not ready:
        gates = [gate for gate in (evaluation or {}).get("gates", ()) if not gate["passed"]]
        names = ", ".join(dict.fromkeys(gate["name"] for gate in gates)) or "the gates"
        raise RequirementError(f"--require: the model is not known to be ready: {names} failed or could not be decided")


def _show_plan(make_plan: Callable[[], Any], as_json: bool, require: bool) -> None:
    with logs.add_handler(logs.Console(sys.stderr)) if as_json else contextlib.nullcontext():
        found = make_plan()
    if as_json:
        print(json.dumps(found))
    if require and not found["fits"]:
        raise RequirementError("--require: the job does not fit this hardware")


@app.command()
def extend(
    model: Annotated[str, Argument(help="A Hub id or a Hugging Face folder.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as seed=1.")] = None,
    to: Annotated[
        str | None, Option(metavar="LENGTH", help="The context length to reach, such as 32k, or 4x the native one.")
    ] = None,
    teacher: Annotated[
        str | None,
        Option(metavar="MODEL", help="A separate teacher. Without --to, the original to repair a scaled model from."),
    ] = None,
    data: Annotated[list[str] | None, Option(metavar="[NAME=]SOURCE", help="A corpus. May be repeated.")] = None,
    task: Task = None,
    tokens: Annotated[str | None, Option(help="How many to train on. Default: 4M.")] = None,
    output: Annotated[str | None, Option(help="The run folder. Default: runs/MODEL-LENGTH.")] = None,
    require: Require = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show the plan, as `linearard plan` does.")] = False,
    gpus: Gpus = None,
    gpus_per_node: GpusPerNode = 8,
    gpu_gib: GpuGib = 80,
    as_json: AsJson = False,
) -> None:
    """Give a model a longer context with the automatic recipe, and judge the result."""
    if as_json and not dry_run:
        raise InputError("--json goes with --dry-run. For a run, use `linearard status --json`")
    extend_model = functools.partial(
        ld.extend,
        model,
        *overrides or (),
        to=to,
        teacher=teacher,
        data=data or (),
        task=task or (),
        tokens=tokens,
        output=output,
        dry_run=dry_run,
        gpus=gpus,
        gpus_per_node=gpus_per_node,
        gpu_gib=gpu_gib,
    )
    if dry_run:
        _show_plan(extend_model, as_json, require)
        return
    with _interruptible():
        run = extend_model()
    if require:
        _check_ready(run.status["ready"], run.evaluation)


@app.command()
def train(recipe: RecipeName, overrides: Overrides = None, require: Require = False) -> None:
    """Run a recipe on this machine, or inside a Ray job on its cluster. The same command resumes."""
    with _interruptible():
        run = ld.train(recipe, *overrides or ())
    if require:
        _check_ready(run.status["ready"], run.evaluation)


@app.command()
def preview(recipe: RecipeName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show the samples as the student gets them. Loads no weights."""
    from linearard_dist.extend.request import load_request
    from linearard_dist.launchers import process

    with logs.add_handler(logs.Console(sys.stderr)):
        process.call("linearard_dist.actions:preview", load_request(recipe, overrides or ()), as_json)


@app.command()
def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpus: Gpus = None,
    gpus_per_node: GpusPerNode = 8,
    gpu_gib: GpuGib = 80,
    as_json: AsJson = False,
    require: Annotated[bool, Option("--require", help="Exit with 3 unless the job fits.")] = False,
) -> None:
    """Check a recipe and show what it would do. Needs no GPU or weights."""
    hardware: dict[str, Any] = {"gpus": gpus, "gpus_per_node": gpus_per_node, "gpu_gib": gpu_gib}
    _show_plan(lambda: ld.plan(recipe, *overrides or (), **hardware), as_json, require)


@app.command()
def status(
    run: Annotated[str, Argument(help="A run folder or a folder of runs, or its URL in a bucket.")],
    as_json: AsJson = False,
) -> None:
    """Say how a run is doing, from its folder alone, or list the runs in a folder."""
    from linearard_dist.runs import listing

    if entries := listing.list_runs(run):
        print(json.dumps(entries) if as_json else listing.table(entries))
        return
    found = ld.Run(run).status
    print(json.dumps(found) if as_json else "\n".join(filter(None, listing.describe(found))))


@app.command("eval")
def evaluate(
    model: Annotated[str, Argument(help="A run folder, a Hugging Face folder or a Hub id.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as samples=50.")] = None,
    teacher: Annotated[str | None, Option(help="The model to compare with.")] = None,
    data: Annotated[list[str] | None, Option(metavar="[NAME=]SOURCE", help="Held-out text. May be repeated.")] = None,
    column: Annotated[str | None, Option(help="The column of --data to read.")] = None,
    task: Task = None,
    output: Annotated[str | None, Option(help="Default: the run, or a folder under runs/.")] = None,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Let the model run its own code.")] = False,
    official: Annotated[bool, Option("--official", help="Run RULER and the paper's short set in lm-eval.")] = False,
    short_tasks: Annotated[str | None, Option(help="With --official: other tasks, separated by commas.")] = None,
    long_tasks: Annotated[str | None, Option(help="With --official: tasks in place of RULER.")] = None,
    task_folder: Annotated[Path | None, Option(help="With --official: your own lm-eval tasks.", exists=True)] = None,
    require: Require = False,
) -> None:
    """Put a model through the gates, beside the original, and write a report."""
    short, long = (None if tasks is None else tasks.replace(",", " ").split() for tasks in (short_tasks, long_tasks))
    found = ld.evaluate(
        model,
        *overrides or (),
        teacher=teacher,
        data=data or (),
        column=column,
        task=task or (),
        output=output,
        trust_remote_code=trust_remote_code,
        official=official,
        short_tasks=short,
        long_tasks=long,
        task_folder=task_folder,
    )
    if require:
        _check_ready(found.get("ready"), found)


@app.command()
def report(
    runs: Annotated[list[str], Argument(help="Folders that hold an eval.json.")],
    output: Annotated[Path, Option(help="The page to write.")] = Path("report.html"),
    show_text: Annotated[bool, Option("--show-text", help="Show your own prompts, and the replies to them.")] = False,
) -> None:
    """Compare evaluated runs on one page."""
    from linearard_dist.evaluation.report import write_report
    from linearard_dist.runs.bucket import open_run

    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise InputError(f"--output: {output} should be a file name that ends in .html")
    write_report([open_run(run).path for run in runs], output, show_text)
    print(f"Report: {output}")


@app.command()
def export(
    run: RunPath,
    step: Annotated[int | None, Option(help="The checkpoint to use. Default: the latest.")] = None,
    output: Annotated[str | None, Option(help="Default: a new folder in the run.")] = None,
    adapter: Annotated[bool, Option("--adapter", help="Write the LoRA adapter, not a merged model.")] = False,
    base: Annotated[str | None, Option(help="Where the base model is now, if it has moved.")] = None,
    dtype: Annotated[str | None, Option(help="bfloat16, float16 or float32. Default: the base model's.")] = None,
) -> None:
    """Write a model or a LoRA adapter from a checkpoint."""
    ld.export(run, step=step, output=output, adapter=adapter, base=base, dtype=dtype)


@app.command()
def recipes(name: Annotated[str | None, Argument(help="Print this one, to copy and edit.")] = None) -> None:
    """List the built-in recipes."""
    from tabulate import tabulate

    from linearard_dist.config.reader import built_in_names, recipe_text

    if name:
        print(recipe_text(name), end="")
        return
    rows = [(known, recipe_text(known).splitlines()[0].removeprefix("# ")) for known in built_in_names()]
    print(tabulate(rows, tablefmt="plain"))


def main() -> None:
    try:
        app(prog_name="linearard")
    except (JobError, OSError) as error:
        logs.write(sys.stderr, f"Error: {error}\n")
        sys.exit(getattr(error, "exit_status", 1))
