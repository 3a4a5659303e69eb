"""Opens the run when a job starts: rank 0 reads the data and claims the folder, and the others check they see it."""

import contextlib
import logging
import secrets
import time
from typing import Any, NamedTuple

from linearard_dist.data.source_checks import check_sources
from linearard_dist.errors import InputError
from linearard_dist.evaluation.eval_data import check_files
from linearard_dist.extend.request import Request
from linearard_dist.extend.rerun import record_request
from linearard_dist.models import hub
from linearard_dist.models.fingerprint import fingerprint
from linearard_dist.models.shared_vocabulary import check_shared_vocabulary
from linearard_dist.models.teacher import fingerprint_of_teacher
from linearard_dist.parallel.peers import Peers
from linearard_dist.planning.plan import Plan
from linearard_dist.runs import auxiliary_files, eval_files, history, migrate, token_preparation
from linearard_dist.runs.base_model import check_base, check_teacher
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.metrics import check_wandb_installed
from linearard_dist.runs.resume import find_resume_point
from linearard_dist.training.job_evaluation import suite_for

VISIBILITY_SECONDS = 30  # a network file system may show a new file late

log = logging.getLogger(__name__)


class Start(NamedTuple):
    """Where a job begins."""

    job_id: str  # random. By it, the other ranks tell rank 0's folder from one with the same path
    step: int  # the last one that is done
    exported: bool  # whether `model/` is the result already


def claim(
    plan: Plan,
    request: Request,
    run: RunFolder,
    ranks: list[dict[str, Any]],
    ray_job: str | None,
    held: contextlib.ExitStack,
) -> Start:
    """On rank 0, check that the job may start or continue `run`, and only then write its files.

    Args:
        plan: the job's, with its resolved recipe.
        request: what that recipe was resolved from.
        run: the output.
        ranks: the role, host and process id of each rank, for job.json.
        ray_job: the id of the Ray submission, likewise.
        held: takes the folder's lock.
    """
    recipe = plan.recipe
    check_sources(recipe.data)
    check_files(recipe.eval)
    check_wandb_installed(recipe)
    auxiliary_files.fetch(recipe.model)
    run.check_recipe(recipe)
    tokenizer = hub.load_tokenizer(recipe.model, recipe.trust_remote_code)
    for warning in check_shared_vocabulary(recipe, plan.spec, tokenizer):
        log.warning("%s", warning)
    suite = suite_for(plan)
    held_out_tokens = suite.text_tokens if suite else 0
    tokens = token_preparation.prepare(run, recipe, tokenizer, plan.spec.shared_vocab_size, held_out_tokens)
    base_fingerprint = fingerprint(recipe.model)
    teacher_fingerprint = fingerprint_of_teacher(recipe)

    held.enter_context(run.lock())
    run.check_recipe(recipe)  # another job may have come and gone meanwhile
    if run.has_progress():
        check_base(run, recipe.model)
        check_teacher(run, recipe)
        migrate.write_missing_files(run.path)
    start = Start(secrets.token_hex(8), *find_resume_point(run, recipe))
    if start.step:
        log.info("Resuming after step %d of %d", start.step, recipe.steps)

    dtype = str(plan.dtype).removeprefix("torch.")
    run.record_start(recipe, tokens.fingerprint, base_fingerprint, dtype, teacher_fingerprint)
    record_request(request, run)
    tokens.save(run)
    eval_files.keep_copies(run, recipe.eval)
    if start.step == recipe.steps:
        history.truncate(run, start.step)  # a stage that has been taken away may have logged later steps
    run.record_job(start.job_id, ranks, ray_job)
    return start


def agree_on(start: Start | None, peers: Peers, run: RunFolder) -> Start:
    """Return rank 0's `start` on every rank, once each of them sees the folder that it belongs to."""
    start = Start(*peers.broadcast("start", start, "to read the data"))
    deadline = time.monotonic() + min(VISIBILITY_SECONDS, peers.timeout / 2)
    while not run.shows_job(start.job_id):
        if time.monotonic() > deadline:
            raise InputError(
                f"output: {peers.name} on {peers.launch.host} does not see what rank 0 wrote to "
                f"{run.location}. Use a bucket, or a folder that every node mounts at the same path"
            )
        time.sleep(0.2)
    peers.all_gather("opened", None, "to open the output folder")
    return start
