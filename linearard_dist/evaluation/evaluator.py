"""`Evaluator`: runs the models through the gates, for a job's ranks together or for one process alone.

Work comes in rounds. Every model gets the first round of every gate. A gate that is then too close to call gets up to
three more. What a folder holds for the same model, suite and data is not measured again.
"""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from linearard_dist import progress
from linearard_dist.config.evaluation import Limits
from linearard_dist.evaluation import results, verdict
from linearard_dist.evaluation.context import Context, Record, Setting
from linearard_dist.evaluation.eval_data import EvalData
from linearard_dist.evaluation.gates import gate_classes
from linearard_dist.evaluation.gates.base import Gate, GateResult
from linearard_dist.evaluation.models import EvaluatedModel, Machine
from linearard_dist.evaluation.runner import open_runner
from linearard_dist.evaluation.suite import Suite
from linearard_dist.hashing import digest
from linearard_dist.models.fingerprint import weights_hash
from linearard_dist.parallel.hardware import release_memory

REVISION = 5  # raise it with any change to what a gate's `measure` gives, or old records are reused
TEACHER = "teacher"
UNTRAINED = "untrained"


class Communicator(Protocol):
    """The processes that evaluate together. Each runs one of `replicas` copies of the model, or with None, no copy."""

    @property
    def rank(self) -> int: ...
    @property
    def replica(self) -> int | None: ...
    @property
    def replicas(self) -> int: ...
    def broadcast(self, value: Any) -> Any: ...
    def all_gather(self, value: Any) -> list[Any]: ...


class SingleProcess:
    rank = 0
    replica = 0
    replicas = 1

    def broadcast(self, value: Any) -> Any:
        return value

    def all_gather(self, value: Any) -> list[Any]:
        return [value]


class Measure(NamedTuple):
    """Samples that one or more gates are judged on."""

    name: str
    setting: Setting


@dataclass
class ModelRecords:
    """What has been measured of one model.

    Attributes:
        key: a hash of the model, the suite and the data. Records with the same key can be reused.
        weights: a hash of the weights alone.
        rounds: the records of each round that was drawn, by measure.
        seconds: what each measure took on rank 0.
    """

    key: str | None = None
    weights: str | None = None
    rounds: dict[Measure, list[list[Record]]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    def records(self, measure: Measure, rounds: int) -> list[Record]:
        return list(itertools.chain.from_iterable(self.rounds.get(measure, [])[:rounds]))


class Evaluator:
    """Every member of `communicator` makes the same calls.

    Args:
        suite: how much to measure.
        data: what to measure on.
        limits: of the gates.
        machine: where this process runs the models.
        communicator: the processes that share the work. By default, this one alone.
    """

    def __init__(
        self, suite: Suite, data: EvalData, limits: Limits, machine: Machine, communicator: Communicator | None = None
    ) -> None:
        self.suite = suite
        self.machine = machine
        self._communicator = communicator or SingleProcess()
        gates = [gate_class(suite, data, limits) for gate_class in gate_classes()]
        self._checks = [(gate, Measure(gate.measure_name, setting)) for gate in gates for setting in gate.settings()]
        self._gate_of: dict[Measure, Gate] = {}
        for gate, measure in self._checks:
            self._gate_of.setdefault(measure, gate)
        self._conditions = {
            "suite": suite.describe(),
            "text": data.text_hash,
            "data": data.describe(),
            "precision": str(machine.dtype).removeprefix("torch."),
            "device": machine.device_type,
        }

    def evaluate(
        self,
        models: dict[str, EvaluatedModel],
        output: Path,
        reuse: Sequence[Path] = (),
        final: bool = True,
        remedy: str | None = None,
    ) -> results.Results | None:
        """Judge the last of `models`, write eval.json, and return its content on rank 0.

        Args:
            models: by role. The teacher comes first, if there is one.
            output: the folder of eval.json.
            reuse: further folders whose records may be reused, beside `output`.
            final: if not, the model to judge is still to come, and nothing is written unless something was measured.
            remedy: the advice under every failed gate, in place of the gate's own.
        """
        measured = self._known_records(models, [*reuse, output])
        rounds = dict.fromkeys(self._gate_of, 1)
        is_news = self._measure_all(models, measured, rounds)
        if final:
            rounds = self._rounds_needed(measured)
            self._measure_all(models, measured, rounds)
        if self._communicator.rank != 0:
            return None
        document = self._document(models, measured, rounds, final, remedy)
        if final or is_news:
            results.write(output / results.NAME, document)
        return document

    def measure(
        self,
        role: str,
        load: Callable[[], Any],
        window: int | None,
        measured: dict[str, ModelRecords],
        rounds: dict[Measure, int] | None = None,
    ) -> bool:
        """Add to `measured[role]` the rounds that it lacks, and return whether there were any.

        Args:
            role: the model's, such as "teacher".
            load: returns the model. It is not called if nothing is missing, or if this process runs no copy.
            window: set for the teacher: the most tokens that it is shown at once.
            measured: the records of the models so far, the teacher's among them.
            rounds: how many each measure needs. By default, one.
        """
        own = measured.setdefault(role, ModelRecords())
        missing = [
            (measure, number)
            for measure, gate in self._gate_of.items()
            for number in range(len(own.rounds.get(measure, [])), rounds[measure] if rounds else 1)
            if gate.indices(measure.setting, number)
        ]
        if not missing:
            return False
        start_time = time.monotonic()
        with progress.phase(f"Evaluating the {results.LABELS[role]}") as phase:
            mine = self._measure_share(role, load, window, missing, measured.get(TEACHER), own.seconds, phase)
            release_memory()
            shares = self._communicator.all_gather(mine)
        for place, (measure, _) in enumerate(missing):
            records = [record for share in shares for record in share[place]]
            own.rounds.setdefault(measure, []).append(sorted(records, key=lambda record: record["index"]))
        own.seconds["all"] = round(own.seconds.get("all", 0) + time.monotonic() - start_time, 2)
        return True

    def judge(
        self, measured: dict[str, ModelRecords], role: str | None, rounds: dict[Measure, int] | None = None
    ) -> list[GateResult]:
        """Return the result of every gate for the model with that role, or for one that is still to come."""

        def records(of: str | None, measure: Measure) -> list[Record] | None:
            return measured[of].records(measure, rounds[measure] if rounds else 1) if of in measured else None

        return [
            gate.judge(
                measure.setting, records(role, measure) or [], records(TEACHER, measure), records(UNTRAINED, measure)
            )
            for gate, measure in self._checks
        ]

    def _known_records(self, models: dict[str, EvaluatedModel], folders: Sequence[Path]) -> dict[str, ModelRecords]:
        """Rank 0 looks for earlier records of each model, and sends them to all ranks."""
        stored = {}
        if self._communicator.rank == 0:
            earlier = [entry for folder in folders for entry in results.measured_in(folder)]
            teacher_key = None
            for role, model in models.items():
                key = digest([REVISION, self._conditions, model.fingerprint(), teacher_key])
                teacher_key = key if role == TEACHER else teacher_key
                matches = [entry for entry in earlier if entry.get("key") == key]
                blank = {"key": key, "weights": weights_hash(model.source)}
                stored[role] = max(
                    matches, key=lambda entry: sum(count for *_, count in entry["rounds"]), default=blank
                )
        return {role: _from_json(entry) for role, entry in self._communicator.broadcast(stored).items()}

    def _measure_all(
        self, models: dict[str, EvaluatedModel], measured: dict[str, ModelRecords], rounds: dict[Measure, int]
    ) -> bool:
        is_news = False
        for role, model in models.items():
            load = functools.partial(model.load, self.machine.dtype, self.machine.placement, self.machine.max_memory)
            is_news |= self.measure(role, load, model.window, measured, self._rounds_of(role, rounds))
        return is_news

    def _rounds_of(self, role: str, rounds: dict[Measure, int]) -> dict[Measure, int]:
        """A baseline takes no further rounds of a gate that it does not decide."""

        def decides(gate: Gate) -> bool:
            return role != UNTRAINED and (role != TEACHER or gate.needs_teacher)

        return {measure: count if decides(self._gate_of[measure]) else 1 for measure, count in rounds.items()}

    def _rounds_needed(self, measured: dict[str, ModelRecords]) -> dict[Measure, int]:
        rounds = dict.fromkeys(self._gate_of, 1)
        for (gate, measure), result in zip(self._checks, self.judge(measured, list(measured)[-1]), strict=True):
            rounds[measure] = max(rounds[measure], gate.rounds_needed(measure.setting, result))
        return rounds

    def _measure_share(
        self,
        role: str,
        load: Callable[[], Any],
        window: int | None,
        work: list[tuple[Measure, int]],
        teacher: ModelRecords | None,
        seconds: dict[str, float],
        phase: progress.Phase,
    ) -> list[list[Record]]:
        """This rank's records for each (measure, round) of `work`."""
        replica = self._communicator.replica
        replicas = self._communicator.replicas
        if replica is None:
            return [[] for _ in work]
        found = []
        with open_runner(load(), self.machine.budget) as runner:
            for place, (measure, number) in enumerate(work):
                gate = self._gate_of[measure]
                theirs = []
                if gate.builds_on_teacher and teacher and not window:
                    theirs = teacher.rounds[measure][number]
                first = (replica + place) % replicas  # rotated, so that short lists do not all go to rank 0
                share = slice(first, None, replicas)
                indices = gate.indices(measure.setting, number)
                if role == UNTRAINED:
                    indices = gate.untrained_indices(measure.setting)
                context = Context(runner, window, measure.setting, indices, theirs, self.suite.seed, share, phase)
                start_time = time.monotonic()
                found.append(list(gate.measure(context)))
                seconds[measure.name] = round(seconds.get(measure.name, 0) + time.monotonic() - start_time, 2)
        return found

    def _document(
        self,
        models: dict[str, EvaluatedModel],
        measured: dict[str, ModelRecords],
        rounds: dict[Measure, int],
        final: bool,
        remedy: str | None,
    ) -> results.Results:
        entries = {role: _to_json(records) for role, records in measured.items()}
        for student in entries.keys() - {TEACHER}:
            own = self.judge(measured, student, rounds)
            entries[student]["gates"] = [dataclasses.asdict(result) for result in own if result.limit is not None]

        role = list(models)[-1] if final else None
        judged = self.judge(measured, role, rounds)
        gates = [result for result in judged if result.limit is not None]
        if not final:
            gates = [dataclasses.replace(gate, advice="The run has not finished.") for gate in gates]
        elif remedy:
            gates = [dataclasses.replace(gate, advice=remedy) if gate.passed is False else gate for gate in gates]
        return {
            "format": results.FORMAT,
            "ready": verdict.is_ready(gates),
            "gates": [dataclasses.asdict(result) for result in gates],
            "metrics": [dataclasses.asdict(result) for result in judged if result.limit is None],
            "weights": measured[role].weights if role else None,
            "files": models[role].behaviour_files() if role else None,
            "verdict": verdict.against_untrained(gates) if role and UNTRAINED in measured else None,
            **self._conditions,
            "models": entries,
        }


def _to_json(model: ModelRecords) -> dict[str, Any]:
    """An entry of `models` in eval.json. The gates' records go under `measures`, and the others under `records`."""
    measures: dict[str, list[Record]] = {}
    others: list[Record] = []
    for (name, setting), rounds in model.rounds.items():
        destination = measures.setdefault(name, []) if setting.has_limit else others
        place = {"measure": name, "length": setting.length, "corpus": setting.corpus, "variant": setting.variant}
        for number, records in enumerate(rounds):
            destination += [place | {"round": number} | record for record in records]
    return {
        "key": model.key,
        "weights": model.weights,
        "seconds": model.seconds,
        "rounds": [[name, *setting, len(rounds)] for (name, setting), rounds in model.rounds.items()],
        "measures": measures,
        "records": others,
    }


def _from_json(entry: dict[str, Any]) -> ModelRecords:
    model = ModelRecords(entry["key"], entry["weights"], seconds=dict(entry.get("seconds", {})))
    for name, *setting, count in entry.get("rounds", []):
        model.rounds[Measure(name, Setting(*setting))] = [[] for _ in range(count)]
    with_limit = [record for records in entry.get("measures", {}).values() for record in records]
    for has_limit, records in ((True, with_limit), (False, entry.get("records", []))):
        for stored in records:
            record = dict(stored)
            setting = Setting(record.pop("length"), record.pop("corpus"), record.pop("variant"), has_limit)
            model.rounds[Measure(record.pop("measure"), setting)][record.pop("round")].append(record)
    return model
