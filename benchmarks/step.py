"""Time the real training step on one GPU, with random weights of a real model's shape, beside the plan's estimate.

The baseline in the same process is the same step in an ordinary loop, where transformers alone can take it.
"""

import argparse
import copy
import functools
import os
import re
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.common import LORA_RECIPE, RESULTS, require_gpu, save
from benchmarks.ordinary import time_ordinary_loop
from linearard_dist.config.reader import RecipeSource, load_recipe
from linearard_dist.config.schema import Recipe
from linearard_dist.data.packed import Packed
from linearard_dist.data.samples import Sampler
from linearard_dist.data.vocabulary import Vocabulary
from linearard_dist.extend.request import load_request
from linearard_dist.extend.resolve import resolve_without_weights
from linearard_dist.models.recompute import Recompute
from linearard_dist.parallel.hardware import GIB, Hardware, release_memory
from linearard_dist.planning.duration import count_flops
from linearard_dist.planning.memory import trainable_parameters
from linearard_dist.planning.plan import Plan
from linearard_dist.planning.planner import make_plan
from linearard_dist.planning.schedule import steps
from linearard_dist.runs.folder import RunFolder
from linearard_dist.training import engine
from linearard_dist.training.student import Student

SHAPES = Path(__file__).parent / "shapes"
PEAK_FLOPS = 989e12  # of an H100 SXM, dense in bf16
DEVICE = torch.device("cuda", 0)
_SHORT = "stages=[{seq_len: 4096, batch: 4, steps: 4, lr: 2e-5}]"
_LONG = "stages=[{seq_len: 32768, batch: 1, steps: 3, lr: 2e-5}]"
_EVERY_TERM = "stages=[{seq_len: 4096, batch: 4, steps: 4, lr: 2e-5, loss: {relation: 1, logit: 1, lm: 1}}]"
_LONGEST = "stages=[{seq_len: 131072, batch: 1, steps: 1, lr: 2e-5}]"
CASES = {  # a recipe, a shape, and overrides
    "7b-4k": ("paper-llama2-7b", "llama2-7b", [_SHORT]),
    "8b-32k": (LORA_RECIPE, "llama3-8b", [_LONG]),
    "8b-32k-small": (LORA_RECIPE, "llama3-8b", [_LONG, "memory.gib=38"]),
    "8b-128k": (LORA_RECIPE, "llama3-8b", [_LONGEST, "rope.factor=16"]),
    "8b-256k": (LORA_RECIPE, "llama3-8b", [_LONGEST, "stages.0.seq_len=256k", "rope.factor=32", "memory.gib=76"]),
    "8b-auto": ("auto-short", "llama3-8b", []),
    "8b-auto-bf16": ("auto-short", "llama3-8b", ["fp8_gradients=false"]),
    "8b-auto-long": ("auto-long", "llama3-8b", []),
    "1.7b-auto": ("auto-short", "smollm2-1.7b", []),
    "gemma3-1b-4k": (LORA_RECIPE, "gemma3-1b", [_EVERY_TERM]),
    "moe-7b-4k": (LORA_RECIPE, "moe-7b", [_EVERY_TERM]),
}
ORDINARY = ("7b-4k", "8b-auto", "1.7b-auto")  # transformers has no teacher that is valid at 32K

KERNEL_KINDS = {  # the first pattern that matches a kernel's name
    "attention": "sdpa|flash|fmha|^_attend",
    "matrix products": "nvjet|gemm|cutlass",
    "relation KL": "^_forward|^_backward",
    "other": "",
}


def recipe_for(name: RecipeSource, shape: str, overrides: list[str]) -> Recipe:
    """Of the automatic recipe, a few steps of its short or its long stage. All their batches draw from one text."""
    overrides = [f"model={SHAPES / shape}", *overrides]
    if name not in ("auto-short", "auto-long"):
        return load_recipe(name, overrides)
    request = load_request({"output": "unused", "rope": {"target_length": "32k"}, "stages": "auto"}, overrides)
    tree = resolve_without_weights(request, RunFolder(request.output)).recipe.model_dump(exclude_unset=True)
    short, long = tree["stages"]
    stage = short | {"steps": 6} if name == "auto-short" else long | {"steps": 3}
    for part in (stage, *stage["mix"]):
        del part["corpora"]
    return load_recipe(tree | {"data": {"source": "builtin:pydoc"}, "stages": [stage | {"warmup": 0}]})


def random_model(plan: Plan, **options: Any) -> Any:
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(plan.spec.student_config), dtype=plan.dtype, **options
        ).eval()


def flops_per_token(plan: Plan) -> float:
    """Of the plan's one stage, with the teacher's pass, and without recomputation or products that never run."""
    spec = plan.spec
    trainable = trainable_parameters(spec, plan.recipe.tune)
    lookups = 0 if spec.base_config.tie_word_embeddings else 1  # the planner counts the input embedding as a product
    total = 0.0
    for batch in plan.batch_plans:
        loss = batch.batch_spec.loss
        flops = count_flops(spec, batch.batch_spec, batch.objectives[False], Recompute(), trainable)
        unused = 2 * (lookups + (not (loss.lm or loss.logit)))  # in the student's forward and backward pass
        if flops.teacher:
            unused += lookups + (not loss.logit)
        embedding = 2 * batch.batch_spec.seq_len * spec.vocab_size * spec.width
        total += flops.batch * (flops.teacher + flops.student - unused * embedding)
    return total / plan.recipe.stages[0].step_tokens


def time_by_kind(profile: Any, seconds: float) -> dict[str, float]:
    """Return the percent of a profiled step's `seconds` that each kind of kernel took, and that none ran."""
    shares = dict.fromkeys(KERNEL_KINDS, 0.0)
    for event in profile.key_averages():
        kind = next(kind for kind, pattern in KERNEL_KINDS.items() if re.search(pattern, event.key))
        shares[kind] += event.device_time_total / 1e6 / seconds
    shares["idle"] = 1 - sum(shares.values())
    return {kind: round(100 * share, 1) for kind, share in shares.items()}


def time_student(plan: Plan) -> dict[str, Any]:
    recipe, spec = plan.recipe, plan.spec
    engine.connect(plan)
    tokens = np.random.default_rng(0).integers(spec.vocab_size, size=recipe.tokens)
    student = Student(
        plan, random_model(plan), DEVICE, Sampler(recipe, Packed.of(tokens), Vocabulary(), spec.target_length)
    )
    *earlier, last = steps(plan)
    rows = [student.step(step)[0] for step in earlier]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        rows.append(student.step(last)[0])
    rows = rows[1:] or rows  # the first compiles
    student.engine.close()
    speed = statistics.median(row["tokens_per_s"] for row in rows)
    return {
        "tokens_per_s": round(speed),
        "share_of_peak": round(speed * flops_per_token(plan) / PEAK_FLOPS, 3),
        "peak_gib": round(max(row["peak_gib"] for row in rows), 1),
        "planned_gib": round(plan.student_bytes / GIB, 1),
        "recomputed_layers": plan.batch_plans[0].recompute.layers,
        "keep_attention": plan.batch_plans[0].recompute.keep_attention,
        "offload": plan.batch_plans[0].recompute.offload,
        "percent_of_step": time_by_kind(profile, last.tokens / rows[-1]["tokens_per_s"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--output", type=Path, default=RESULTS / "step.json")
    parser.add_argument("--no-baseline", action="store_true", help="leave the ordinary loop out")
    arguments = parser.parse_args()
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # the longest steps fill the card
    require_gpu()
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0")
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    results, hardware = [], Hardware.of(DEVICE)
    for case in arguments.case or CASES:
        name, shape, overrides = CASES[case]
        plan = make_plan(recipe_for(name, shape, [*overrides, *arguments.overrides]), 1, hardware)
        loops = {"student": time_student}
        if case in ORDINARY and not arguments.no_baseline:
            loops["ordinary"] = functools.partial(time_ordinary_loop, build=functools.partial(random_model, plan))
        for label, loop in loops.items():
            release_memory()
            left_over = round(torch.cuda.memory_allocated() / GIB, 1)
            results.append({"case": case, "loop": label, **loop(plan), "left_over_gib": left_over})
            print(results[-1], flush=True)
            save(arguments.output, results)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
