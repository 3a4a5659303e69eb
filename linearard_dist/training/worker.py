"""One process of a job, from meeting its peers to the final report. Every launcher calls `run_worker`."""

import errno
import gc
import re
import traceback
from typing import NoReturn

import torch

from linearard_dist.config.schema import Recipe
from linearard_dist.errors import JobError, RankLostError, first_line
from linearard_dist.ops.attention import choose_backend
from linearard_dist.parallel import groups
from linearard_dist.parallel.bridge import Sender
from linearard_dist.parallel.peers import Launch, Peers
from linearard_dist.planning import describe
from linearard_dist.planning.plan import Plan
from linearard_dist.runs.checkpoints import Checkpoint
from linearard_dist.runs.export import export_model
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.text import load_sampler
from linearard_dist.training import teacher
from linearard_dist.training.assessment import Assessment
from linearard_dist.training.startup import Start, open_run


def run_worker(recipe: Recipe, launch: Launch) -> None:
    """Returns when the job is done. On any rank's failure the process exits, after `launch.report` where it began."""
    peers = Peers(launch, recipe.parallel.timeout)
    try:
        _work(recipe, peers)
        peers.leave()
    except Exception as error:
        _fail(error, peers)


def _work(recipe: Recipe, peers: Peers) -> None:
    plan, roster = groups.join(recipe, peers)
    lead = peers.rank == 0
    choose_backend(recipe.attention, peers.launch.device, plan.dtype)  # refuses `flash` early if it cannot run
    if lead:
        print(describe.summary(plan), *describe.warnings(plan), sep="\n", flush=True)

    with open_run(plan, peers, roster) as (run, start):
        assessment = Assessment(plan, peers, run)
        assessment.before()
        if start.step < recipe.steps:
            _play_role(plan, peers, run, start)
        if lead and not run.model.exists():
            export_model(recipe, Checkpoint(run.checkpoint(recipe.steps)), run.model, plan.dtype)
        peers.share("exported", None, "to export the model")
        assessment.after()
        if lead:
            print(f"Done. The model is in {run.model}", flush=True)


def _play_role(plan: Plan, peers: Peers, run: RunFolder, start: Start) -> None:
    """Train or teach, and then free the device for the evaluation."""
    sampler = load_sampler(run, plan.recipe, plan.spec.target_length)
    bridge = groups.start_bridge(peers) if plan.layout.teachers else None
    if peers.rank < plan.layout.students:
        group = groups.start_students(plan.layout, peers)
        from linearard_dist.training.loop import train  # imports DeepSpeed, which teachers do without

        train(plan, peers, sampler, group, bridge, Checkpoint(run.checkpoint(start.step)) if start.step else None)
        torch.distributed.destroy_process_group()
    else:
        sender = Sender(plan, peers, bridge, lambda error: _fail(error, peers))
        teacher.serve(plan, peers.rank, peers.launch.device, sampler, sender, start.step)
    peers.gather("trained", None, "to finish training")
    if bridge:
        bridge.shutdown()
    gc.collect()
    torch.cuda.empty_cache()


def explain(error: BaseException, rank_name: str) -> JobError | None:
    """The error in the user's terms, if it is one that the user can act on."""
    if isinstance(error, torch.OutOfMemoryError):
        return JobError(f"{rank_name} ran out of GPU memory. To need less, {describe.MEMORY_REMEDIES}.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return JobError(
            f"{rank_name}: the disk is full ({error.strerror}). The last checkpoint is intact: "
            "make room, and the same command resumes."
        )
    return error if isinstance(error, JobError) else None


def _fail(error: BaseException, peers: Peers) -> NoReturn:
    me = peers.names[peers.rank]
    if explained := explain(error, me):
        peers.fail(explained)
    # gloo reports a peer's death as a plain RuntimeError, which is an effect and not the cause.
    broken_link = isinstance(error, torch.distributed.DistError) or re.search("gloo|onnection", str(error))
    if broken_link and (silent := peers.silent_peer()):
        peers.fail(RankLostError(f"{silent} died"))
    traceback.print_exception(error)
    peers.fail(RankLostError(f"{me} failed with {type(error).__name__}: {first_line(error)}"))
