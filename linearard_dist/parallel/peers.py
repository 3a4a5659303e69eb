"""The control plane: small messages through the job's store, heartbeats, and one agreed cause of failure."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch.distributed import DistError, Store

from linearard_dist.config.schema import Recipe
from linearard_dist.errors import InputError, JobError, RankLostError

BEAT_SECONDS = 0.25
MAX_SILENCE_SECONDS = 300
START_SECONDS = 300
_KINDS = {kind.__name__: kind for kind in (JobError, InputError, RankLostError)}


def store_timeout(recipe: Recipe) -> timedelta:
    """For connecting to the job's store, and for the waits inside PyTorch that go through it."""
    return timedelta(seconds=max(START_SECONDS, 2 * recipe.parallel.timeout))


@dataclass(frozen=True)
class Launch:
    """What a launcher gives each process. `process` is the launcher's own numbering; ranks are assigned later."""

    process: int
    size: int
    host: str
    device: torch.device
    store: Store
    stop: threading.Event  # set to ask for a checkpoint and an exit
    report: Callable[[JobError], None]  # told of the job's first failure, by the process that found it
    store_process: int | None = 0  # None if the launcher serves the store
    before_exit: Callable[[type[JobError]], None] = lambda kind: None  # on every process of a job that failed


class Peers:
    """Each process watches the next one's heartbeat, so a silent process is named by its neighbour."""

    def __init__(self, launch: Launch, timeout: float) -> None:
        self.launch, self.timeout = launch, timeout
        self.rank = launch.process
        self.names = [f"process {process}" for process in range(launch.size)]  # by rank
        self.stop_requested = False
        self.saves_before_stopping = False  # while true, rank 0's training loop acts on a stop request itself
        self._ranks = list(range(launch.size))  # by process
        self._store = launch.store
        self._left = threading.Event()
        self._failing = threading.RLock()
        self._store_seen = self._last_step = time.monotonic()
        self._threads = [threading.Thread(target=watch, daemon=True) for watch in (self._beat, self._watch_store)]
        for thread in self._threads:
            thread.start()

    def assign(self, ranks: list[int], names: list[str]) -> None:
        self._ranks, self.names, self.rank = ranks, names, ranks[self.launch.process]

    def post(self, key: str, value: Any = None) -> None:
        self._store.set(key, json.dumps(value))

    def note_step(self) -> None:
        """While the job takes steps no wait times out: a teacher may sit out a whole stage."""
        self._store.add("steps", 1)

    def wait(self, key: str, sender: int, what: str, *, consume: bool = False, at_least: float = 0) -> Any:
        """The value that `sender` posts under `key`. It polls, because a blocking call would lock out the heartbeat."""
        patience = max(self.timeout + 8 * BEAT_SECONDS, at_least)
        began = time.monotonic()
        while not self._store.check([key]):
            waited = time.monotonic() - began
            if min(waited, time.monotonic() - self._last_step) > patience:
                raise RankLostError(
                    f"{self.names[self.rank]} timed out after {waited:.0f} s waiting for {self.names[sender]} {what}. "
                    "If it is only slow, raise parallel.timeout"
                )
            time.sleep(min(0.0002 + waited / 200, 0.05))
        value = json.loads(self._store.get(key))
        if consume:
            self._store.delete_key(key)
        return value

    def share(self, key: str, value: Any, what: str) -> Any:
        """Rank 0's `value`, on every rank."""
        if self.rank == 0:
            self.post(key, value)
        return self.wait(key, 0, what)

    def gather(self, key: str, value: Any, what: str, at_least: float = 0) -> list[Any]:
        """Every rank's `value`, on every rank."""
        self.post(f"{key}/{self.rank}", value)
        return [self.wait(f"{key}/{rank}", rank, what, at_least=at_least) for rank in range(self.launch.size)]

    def leave(self) -> None:
        """Wait for the others. The process that serves the store goes last."""
        self.gather("finished", None, "to finish")
        self._left.set()
        for thread in self._threads:
            thread.join()
        self.post(f"left/{self.rank}")
        if self.launch.process == self.launch.store_process:
            for rank in range(self.launch.size):
                self.wait(f"left/{rank}", rank, "to leave")

    def silent_peer(self) -> str | None:
        """After a broken connection: who, if anyone, has stopped beating."""
        keys = [f"beat/{process}" for process in range(self.launch.size)]
        try:
            before = [self._store.add(key, 0) for key in keys]
            time.sleep(6 * BEAT_SECONDS)
            silent = [p for p, key in enumerate(keys) if self._store.add(key, 0) == before[p]]
        except DistError:
            return self._store_owner()
        return next((self.names[self._ranks[p]] for p in silent if p != self.launch.process), None)

    def fail(self, error: JobError, *, store_alive: bool = True) -> NoReturn:
        """End this process, and through the store all others. Only the job's first failure is reported.

        Threads may be stuck in collectives that will never finish, so nothing is cleaned up.
        """
        with self._failing:
            mine = json.dumps([type(error).__name__, str(error), self.launch.process]).encode()
            first = mine
            if store_alive:
                with contextlib.suppress(DistError):
                    first = self._store.compare_set("failure", "", mine.decode())
            if first == mine:
                self.launch.report(error)
            self._exit(first)

    def _exit(self, failure: bytes) -> NoReturn:
        kind = _KINDS[json.loads(failure)[0]]
        with self._failing:
            sys.stdout.flush()
            sys.stderr.flush()
            if self.launch.process == self.launch.store_process:
                time.sleep(4 * BEAT_SECONDS)  # the others read the cause from this process
            self.launch.before_exit(kind)
            os._exit(kind.exit_status)

    def _store_owner(self) -> str:
        process = self.launch.store_process
        return "the launcher" if process is None else self.names[self._ranks[process]]

    def _lost(self, who: str, seconds: float) -> RankLostError:
        return RankLostError(f"{who} has stalled: {self.names[self.rank]} heard nothing from it for {seconds:.0f} s")

    def _beat(self) -> None:
        watched = (self.launch.process + 1) % self.launch.size
        count, steps, changed = 0, 0, time.monotonic()
        try:
            while not self._left.wait(BEAT_SECONDS):
                self._store.add(f"beat/{self.launch.process}", 1)
                if self._store.check(["failure"]):
                    self._exit(self._store.get("failure"))
                self.stop_requested = self._store.add("stop", int(self.launch.stop.is_set())) > 0
                if self.stop_requested and self.rank == 0 and not self.saves_before_stopping:
                    self.fail(JobError("Stopped on request. The same command carries on from here."))
                latest = self._store.add(f"beat/{watched}", 0)
                self._store_seen = now = time.monotonic()
                if steps != (steps := self._store.add("steps", 0)):
                    self._last_step = now
                if latest != count or latest == 0:
                    count, changed = latest, now
                elif now - changed > min(self.timeout, MAX_SILENCE_SECONDS):
                    self.fail(self._lost(self.names[self._ranks[watched]], now - changed))
        except DistError:
            self.fail(RankLostError(f"{self._store_owner()} died"), store_alive=False)

    def _watch_store(self) -> None:
        """If the store's own process stalls, `_beat` blocks inside a call to it."""
        while not self._left.wait(BEAT_SECONDS):
            silence = time.monotonic() - self._store_seen
            if silence > min(self.timeout, MAX_SILENCE_SECONDS):
                self.fail(self._lost(self._store_owner(), silence), store_alive=False)
