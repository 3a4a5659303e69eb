"""Each process watches the next one's heartbeat, so a silent process is named by its neighbour."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from torch.distributed import DistError, Store

from linearard_dist import progress
from linearard_dist.errors import JobError, RankLostError
from linearard_dist.parallel.clock import Silence
from linearard_dist.parallel.ending import Failure
from linearard_dist.parallel.peers import Peers

BEAT_SECONDS = 0.25
MAX_SILENCE_SECONDS = 300
BUSY = 0.1  # of a core; waiting takes a tenth of that


def beats(store: Store, process: int, add: int = 0) -> int:
    return store.add(f"beat/{process}", add)


def check_pulse(silence: Silence, count: int, timeout: float, who: str) -> None:
    """A process that has yet to beat is still starting."""
    if (seconds := silence.seconds(count)) > min(timeout, MAX_SILENCE_SECONDS) and count:
        raise RankLostError(f"{who} has stalled: nothing was heard from it for {seconds:.0f} s")


class _Effort:
    """Whether this process is getting anywhere: by its phases' counts, or in one that has none, by using the CPU."""

    def __init__(self) -> None:
        self._position, self._cpu = progress.position(), time.process_time()

    def shows(self) -> bool:
        before, self._position = self._position, progress.position()
        used, self._cpu = time.process_time() - self._cpu, time.process_time()
        phase = progress.current()
        return before != self._position or (phase is not None and not phase.total and used > BUSY * BEAT_SECONDS)


class Heartbeat:
    def __init__(self, peers: Peers, failure: Failure, each_beat: Callable[[], None]) -> None:
        self._peers, self._failure, self._each_beat = peers, failure, each_beat
        self._rounds, self._idle = 1, Silence()
        self._work_expected = False
        self._ended = threading.Event()
        self._threads = [threading.Thread(target=watch, daemon=True) for watch in (self._beat, self._watch_store)]
        for thread in self._threads:
            thread.start()

    def end(self) -> None:
        self._ended.set()
        for thread in self._threads:
            thread.join()

    @contextlib.contextmanager
    def expecting_work(self) -> Iterator[None]:
        """The time-out of the collectives within. It is longer than the peers' own waits, which name the culprit."""
        self._idle, self._work_expected = Silence(), self._peers.launch.size > 1
        yield
        self._work_expected = False

    def silent_peer(self) -> str | None:
        """After a broken connection: who, if anyone, has stopped beating."""
        launch = self._peers.launch
        others = [process for process in range(launch.size) if process != launch.process]
        try:
            before = {process: beats(launch.store, process) for process in others}
            time.sleep(6 * BEAT_SECONDS)
            return next((self._peers.name_of(p) for p in others if beats(launch.store, p) == before[p]), None)
        except DistError:
            return self._peers.name_of(launch.store_process)

    def _beat(self) -> None:
        peers, launch = self._peers, self._peers.launch
        watched, silence, effort = (launch.process + 1) % launch.size, Silence(), _Effort()
        try:
            while not self._ended.wait(BEAT_SECONDS):
                beats(launch.store, launch.process, add=1)
                self._failure.poll()
                self._each_beat()
                check_pulse(silence, beats(launch.store, watched), peers.timeout, peers.name_of(watched))
                work = peers.note_work(int(effort.shows()))
                if self._work_expected and (idle := self._idle.seconds(work)) > 2 * peers.timeout + 10:
                    raise RankLostError(
                        f"no rank has got further for {idle:.0f} s. If they are only slow, raise parallel.timeout"
                    )
                self._rounds += 1
        except JobError as error:
            self._failure.declare(error)
        except DistError:
            self._failure.declare(RankLostError(f"{peers.name_of(launch.store_process)} died"), store_alive=False)

    def _watch_store(self) -> None:
        """If the store's own process stalls, `_beat` blocks inside a call to it."""
        peers, silence = self._peers, Silence()
        try:
            while not self._ended.wait(BEAT_SECONDS):
                check_pulse(silence, self._rounds, peers.timeout, peers.name_of(peers.launch.store_process))
        except JobError as error:
            self._failure.declare(error, store_alive=False)
