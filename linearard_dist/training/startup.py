"""Opening the run: rank 0 reads the data and claims the output folder, and the others check that they see it."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from linearard_dist.errors import InputError
from linearard_dist.models import hub
from linearard_dist.models.fingerprint import fingerprint
from linearard_dist.parallel.peers import Peers
from linearard_dist.planning.plan import Plan
from linearard_dist.runs import checkpoints
from linearard_dist.runs.folder import RunFolder
from linearard_dist.runs.metrics import check_sinks
from linearard_dist.runs.text import settle_text
from linearard_dist.training.assessment import suite_for

VISIBILITY_SECONDS = 30  # a network file system may show a new file late


class Start(NamedTuple):
    job: str  # a random name, by which the others know rank 0's folder from one with the same path
    step: int  # the last one done


@contextlib.contextmanager
def open_run(plan: Plan, peers: Peers, roster: list[dict[str, Any]]) -> Iterator[tuple[RunFolder, Start]]:
    run = RunFolder(plan.recipe.output)
    with contextlib.ExitStack() as held:
        message = None
        if peers.rank == 0:
            start = _claim(plan, run, roster, held)
            message = [start.job, start.step]
        job, step = peers.share("start", message, "to read the data")
        deadline = time.monotonic() + min(VISIBILITY_SECONDS, peers.timeout / 2)
        while run.job_name() != job:
            if time.monotonic() > deadline:
                raise InputError(
                    f"output: {peers.names[peers.rank]} on {peers.launch.host} does not see what rank 0 wrote to "
                    f"{run.path}. Use a folder that every node mounts at the same path"
                )
            time.sleep(0.2)
        peers.gather("opened", None, "to open the output folder")
        yield run, Start(job, step)


def _claim(plan: Plan, run: RunFolder, roster: list[dict[str, Any]], held: contextlib.ExitStack) -> Start:
    """Nothing is written before every check has passed."""
    recipe, spec = plan.recipe, plan.spec
    check_sinks(recipe)
    run.check_recipe(recipe)
    tokenizer = hub.load_tokenizer(recipe.model, recipe.trust_remote_code)
    suite = suite_for(plan)
    text = settle_text(run, recipe, tokenizer, spec.vocab_size, suite.text_tokens if suite else 0)
    contents = {"data": text.fingerprint, "model": fingerprint(recipe.model, 1)}

    held.enter_context(run.lock())
    run.begin(recipe, contents, str(plan.dtype).removeprefix("torch."))
    text.save(run)
    latest = checkpoints.latest(run, set_aside=True)
    if latest:
        print(f"Resuming after step {latest.step} of {recipe.steps}", flush=True)
    job = secrets.token_hex(8)
    run.announce(job, roster)
    # A finished run stays finished after its checkpoints are cleared away.
    return Start(job, latest.step if latest else recipe.steps if run.model.exists() else 0)
