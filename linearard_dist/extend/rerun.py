"""Records the request that a run begins with, and compares later requests for that run with it.

A later request gets the run's choices again, or is refused if it would change them. The choices are never made twice,
so a run resumes unchanged even if a later release has another rule. Only the budget may grow, which appends a round.
"""

import shlex
from pathlib import Path
from typing import Any

from linearard_dist.config.data import AUTO_CORPORA, SYNTHETIC_CORPORA, Corpus
from linearard_dist.config.reader import load
from linearard_dist.config.schema import Recipe
from linearard_dist.config.stages import Stage
from linearard_dist.errors import InputError
from linearard_dist.evaluation import results
from linearard_dist.extend.next_round import FailedGate, next_round, tokens_of_least_round
from linearard_dist.extend.request import Auto, Request, dump_request
from linearard_dist.runs import atomic, identity
from linearard_dist.runs.folder import RunFolder


def check_request(request: Request, run: RunFolder) -> None:
    """Raise InputError if `request` may not start or continue `run`, as far as that shows without the model."""
    run.check_usable()
    recipe = request.to_recipe() if request.is_complete else resumed_recipe(request, run)
    if recipe:
        run.check_recipe(recipe)


def resumed_recipe(request: Request, run: RunFolder) -> Recipe | None:
    """Return `request` with the choices that `run` has made, or None if they are still to be made.

    The keys that are not choices come from the request. `RunFolder.check_recipe` compares those.

    Raises:
        InputError: the request would lead to other choices.
    """
    run.check_usable()
    if not run.has_progress():
        return None
    first = load(Request, run.request) if run.request.exists() else None
    begun = run.read_recipe()
    request = request.model_copy(update={"sliding_window": request.sliding_window or begun.sliding_window})
    if not request.has_auto_stages:
        asks_the_same = first and not first.has_auto_stages and first.rope == request.rope
        return request.to_recipe(rope=begun.rope) if asks_the_same else None

    if first is None or not first.has_auto_stages:
        raise InputError(
            f"output: {run.location} holds a run whose stages were written out, and these are automatic. Choose "
            f"another output, or resume it with `linearard train {shlex.quote(run.address(run.recipe))}`"
        )
    if changes := _changed_inputs(first, request, begun):
        raise run.other_recipe_error(changes)
    return request.to_recipe(
        precision=begun.precision,
        rope=begun.rope,
        tune=begun.tune,
        optimizer=request.optimizer.with_betas_or(begun.optimizer.betas),
        stages=begun.stages + _appended_stages(first, request, begun, run),
        data={"corpora": _resumed_corpora(request, begun, run)},
    )


def record_request(request: Request, run: RunFolder) -> None:
    """Keep the request that a run begins with, in request.yaml. Reruns are compared with it.

    A later automatic request updates the file, but of the rule's inputs only the budget.
    """
    if not run.has_progress() and request.is_complete:
        atomic.remove(run.request)
    elif not run.has_progress():
        atomic.write_text(run.request, dump_request(request))
    elif request.has_auto_stages:
        first = load(Request, run.request)
        auto = (first.auto or Auto()).model_copy(update={"tokens": (request.auto or Auto()).tokens})
        inputs = {"precision": first.precision, "rope": first.rope, "tune": first.tune, "auto": auto}
        atomic.write_text(run.request, dump_request(request.model_copy(update=inputs)))


def _changed_inputs(first: Request, now: Request, begun: Recipe) -> list[str]:
    """How the inputs of the rule differ. Setting a key to what was chosen for it anyway is no difference."""
    before = _inputs(first)
    wanted = _inputs(now)
    chosen = identity.dotted(begun.model_dump(include={"precision", "rope", "tune"}, exclude_none=True))
    chosen["auto.lr"] = begun.stages[0].lr
    for key in wanted.keys() & chosen.keys():
        before.setdefault(key, chosen[key])
    if wanted.get("rope.target_length") == begun.rope.target_length and "rope.target_length" in wanted:
        before["rope.target_length"] = begun.rope.target_length  # which may have been given as a multiple
    before["auto.tokens"] = max(before["auto.tokens"], wanted["auto.tokens"])
    return identity.describe_changes(before, wanted, unset="not set")


def _inputs(request: Request) -> dict[str, Any]:
    sections = {"rope": request.rope, "tune": request.tune, "auto": request.auto or Auto()}
    keys: dict[str, Any] = {} if request.precision == "auto" else {"precision": request.precision}
    for name, section in sections.items():
        for key, value in section.model_dump(exclude_none=True).items():
            keys |= identity.dotted(value, f"{name}.{key}.")
    return keys


def _appended_stages(first: Request, now: Request, begun: Recipe, run: RunFolder) -> tuple[Stage, ...]:
    """The round that a larger budget adds, or none if the run has it already."""
    budget = (now.auto or Auto()).tokens
    budget_before = (first.auto or Auto()).tokens
    least = begun.tokens + tokens_of_least_round(begun)
    if budget >= least:
        return next_round(begun, budget - begun.tokens, _failed_gates(run))
    if budget > budget_before >= begun.tokens:
        raise InputError(f"auto.tokens: the run in {run.location} has {begun.tokens:,}: to train on, allow {least:,}")
    return ()


def _failed_gates(run: RunFolder) -> list[FailedGate]:
    gates = results.read(run.evaluation)["gates"] if run.evaluation.exists() else []
    return [(gate["name"], gate["corpus"]) for gate in gates if gate["passed"] is False]


def _resumed_corpora(request: Request, begun: Recipe, run: RunFolder) -> dict[str, Corpus]:
    """The user's corpora where the request says they are now, and the rule's where the run is now."""
    weights = {name: corpus.weight for name, corpus in request.data.corpora.items() if corpus.weight}
    if weights != {name: corpus.weight for name, corpus in begun.data.user_corpora.items() if corpus.weight}:
        raise InputError(f"data: the run in {run.location} began with other corpora or weights: choose another output")
    corpora = dict(request.data.corpora)
    for name, corpus in begun.data.corpora.items():
        if name in SYNTHETIC_CORPORA:
            source = run.address(run.synthetic.absolute() / Path(corpus.source[0]).name)
            corpora[name] = corpus.model_copy(update={"source": (source,)})
        elif name in AUTO_CORPORA:
            corpora[name] = corpus
    return corpora
