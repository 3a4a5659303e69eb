"""Time the real training step on one GPU, with random weights of a real model's shape, beside the plan's estimate.

The baseline in the same process is the same loss in an ordinary loop: transformers' forward pass, peft and AdamW.
"""

import argparse
import copy
import gc
import os
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.common import RESULTS, require_gpu, save
from linearard_dist import relation_kl
from linearard_dist.config.reader import load_recipe
from linearard_dist.data.samples import Sampler
from linearard_dist.data.tokens import Vocabulary
from linearard_dist.models import tuning
from linearard_dist.parallel.hardware import GIB
from linearard_dist.planning.plan import Hardware, Plan, make_plan
from linearard_dist.planning.schedule import steps
from linearard_dist.training import engine
from linearard_dist.training.student import Student

SHAPES = Path(__file__).parent / "shapes"
DEVICE = torch.device("cuda", 0)
_SHORT = "stages=[{seq_len: 4096, batch: 4, steps: 4, lr: 2e-5}]"
_LONG = "stages=[{seq_len: 32768, batch: 1, steps: 3, lr: 2e-5}]"
_EVERY_TERM = "stages=[{seq_len: 4096, batch: 4, steps: 4, lr: 2e-5, loss: {relation: 1, logit: 1, lm: 1}}]"
CASES = {
    "7b-4k": ("paper-llama2-7b", [f"model={SHAPES / 'llama2-7b'}", _SHORT]),
    "8b-32k": ("paper-llama3-8b", [f"model={SHAPES / 'llama3-8b'}", _LONG, "memory.gib=58"]),
    "8b-32k-small": ("llama3-8b", [f"model={SHAPES / 'llama3-8b'}", _LONG, "memory.gib=38"]),
    "gemma3-1b-4k": ("llama3-8b", [f"model={SHAPES / 'gemma3-1b'}", _EVERY_TERM]),
    "moe-7b-4k": ("llama3-8b", [f"model={SHAPES / 'moe-7b'}", _EVERY_TERM]),
}


def random_model(plan: Plan, **options: Any) -> Any:
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(plan.spec.student_config), dtype=plan.dtype, **options
        ).eval()


def time_student(plan: Plan) -> dict[str, Any]:
    recipe, spec = plan.recipe, plan.spec
    engine.connect(plan)
    tokens = np.random.default_rng(0).integers(spec.vocab_size, size=recipe.tokens)
    student = Student(
        plan, random_model(plan), DEVICE, Sampler(recipe, tokens, Vocabulary(spec.vocab_size), spec.target_length)
    )
    rows = [student.step(step)[0] for step in steps(plan)][1:]  # the first compiles
    student.engine.close()
    return {
        "tokens_per_s": round(statistics.median(row["tokens_per_s"] for row in rows)),
        "peak_gib": round(max(row["peak_gib"] for row in rows), 1),
        "planned_gib": round(plan.parts[0].student_bytes / GIB, 1),
        "recomputed_layers": plan.parts[0].recompute.layers,
    }


def time_ordinary_loop(plan: Plan) -> dict[str, Any]:
    """Both passes run the whole model and the student's are checkpointed. The KL is ours, which flatters this loop."""
    seen: list[torch.Tensor] = []

    def recording(module: Any, q: Any, k: Any, v: Any, *rest: Any, **options: Any) -> Any:
        seen[:] = q, k, v
        return transformers.AttentionInterface()["sdpa"](module, q, k, v, *rest, **options)

    transformers.AttentionInterface.register("recording", recording)
    stage = plan.recipe.stages[0]
    teacher, student = (random_model(plan, attn_implementation="recording") for _ in range(2))
    tuning.add_lora(student, plan.spec.projections, plan.recipe.tune)
    student.train().gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(tuning.trainable(student).values(), stage.lr, fused=True)
    speeds = []
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        began = time.perf_counter()
        for tokens in torch.randint(plan.spec.vocab_size, (stage.batch, 1, stage.seq_len), device=DEVICE):
            with torch.no_grad():
                teacher.base_model(tokens, use_cache=False)
            targets = list(seen)
            student.base_model(tokens, use_cache=False)
            sum(map(relation_kl, seen, targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        speeds.append(stage.batch * stage.seq_len / (time.perf_counter() - began))
    seen.clear()
    return {"tokens_per_s": round(speeds[-1]), "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--output", type=Path, default=RESULTS / "step.json")
    arguments = parser.parse_args()
    require_gpu()
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0")
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    results = []
    for case in arguments.case or CASES:
        name, overrides = CASES[case]
        plan = make_plan(load_recipe(name, [*overrides, *arguments.overrides]), 1, Hardware.of(DEVICE))
        # transformers alone has no teacher that is valid at 32K, and the baseline has only the relation term.
        comparable = plan.parts[0].grouping is None and not plan.parts[0].part.loss.lm
        for loop in (time_student, time_ordinary_loop) if comparable else (time_student,):
            gc.collect()
            torch.cuda.empty_cache()
            left_over = round(torch.cuda.memory_allocated() / GIB, 1)
            results.append(
                {"case": case, "loop": loop.__name__.removeprefix("time_"), **loop(plan), "left_over_gib": left_over}
            )
            print(results[-1], flush=True)
    save(arguments.output, results)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
