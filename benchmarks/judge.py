"""Time the gates for a run's three models, or for one model and its teacher, with nothing reused."""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.common import RESULTS, save
from linearard_dist.config.evaluation import Eval
from linearard_dist.config.reader import validate
from linearard_dist.evaluation import command
from linearard_dist.runs.folder import RunFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a run, or with --teacher a Hugging Face folder or a Hub id")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="keys of `eval`, such as qa=FILE")
    parser.add_argument("--teacher")
    parser.add_argument("--data", action="append", default=[], metavar="[NAME=]SOURCE")
    parser.add_argument("--gib", type=float, help="the memory that the evaluation may use")
    parser.add_argument("--output", type=Path, default=RESULTS / "judge.json", help="written only on a GPU")
    arguments = parser.parse_intermixed_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("linearard_dist").setLevel(logging.INFO)

    settings, began = validate(Eval, {}, arguments.overrides), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.teacher:
            target = command.model_target(arguments.model, arguments.teacher, RunFolder(folder), False)
        else:
            target = command.run_target(RunFolder(arguments.model), RunFolder(folder))
        found = command.judge(target, settings, arguments.data, gib=arguments.gib)
    rows = [{"model": name, "seconds": model["seconds"]} for name, model in found["models"].items()]
    for row in rows:
        print(f"{row['model']:<9}", *(f"{part} {seconds:.1f} s" for part, seconds in row["seconds"].items()), sep="  ")
    whole = {"length": found["suite"]["target_length"], "seconds": round(time.monotonic() - began, 2)}
    print(f"With reading the text and writing the report: {whole['seconds']:.1f} s")
    if torch.cuda.is_available():
        whole["peak_gib"] = round(torch.cuda.max_memory_allocated() / 2**30, 2)
        whole["samples"] = [[gate["name"], gate["corpus"], gate["samples"]] for gate in found["gates"]]
        print(f"Peak memory: {whole['peak_gib']} GiB")
        save(arguments.output, [*rows, whole])


if __name__ == "__main__":
    main()
