"""`BucketRun`: a run folder in S3, GCS or Azure. Each node works in a local mirror, and rank 0 uploads its changes.

A bucket has no rename, so the file that marks a folder as complete is uploaded last, and deleted first.
"""

import contextlib
import glob
import itertools
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from linearard_dist import progress
from linearard_dist.errors import JobError
from linearard_dist.runs import lease
from linearard_dist.runs.folder import LAUNCH_STATUS, RunFolder, local_path
from linearard_dist.storage import Bucket, Mirror, cache_for, is_bucket, matching

RENEWALS_PER_LOG_UPLOAD = 5
_STATUS = ("status.json",)
_LOGS = ("metrics.jsonl", "run.log", "tensorboard/*", *_STATUS)  # uploaded while they grow
_COMPLETION_MARKERS = ("text.json", "checkpoints/*/manifest.json", "*config.json", "*linearard.json")
_RECORDS = (
    *("run.json", "recipe.yaml", "request.yaml", "status.json", "job.json", "metrics.jsonl", "eval.json"),
    *("checkpoints/*/manifest.json", "model*/config.json", "model/linearard.json", "adapter*/config.json"),
)
_UPDATED_IN_PLACE = ("run.log", "text.json", "wandb-id", "official.json", "report.html", "evaluations/*", "sampled/*")


class BucketRun(RunFolder):
    """Open one with `open_run`, `open_for_job` or `editing`.

    Args:
        url: the run's place in the bucket.
        home: the local folder of its mirror.
    """

    def __init__(self, url: str, home: Path) -> None:
        self._bucket = Bucket(url)
        self._mirror = Mirror(self._bucket, home)
        super().__init__(self._mirror.folder)
        self.location = self._bucket.url
        self._lease: lease.Lease | None = None
        self._lease_ended = threading.Event()
        self._sending = threading.Lock()

    def address(self, path: Path) -> str:
        return f"{self.location}/{path.relative_to(self.path)}"

    def local(self, path: Path) -> Path:
        pattern = glob.escape(str(path.relative_to(self.path)))
        self.download(pattern, f"{pattern}/*")
        return path

    @contextlib.contextmanager
    def syncing(self) -> Iterator[None]:
        """Nothing is deleted from the bucket before everything new has arrived there."""
        yield
        if self._lease:
            self._lease.check()
        self._upload_logs(_LOGS, retry=True)
        with progress.phase(f"Uploading to {self.location}", unit="MiB", quiet=True) as phase:
            present = self._mirror.local_files()
            for name in sorted(set(present) - set(matching(present, (*_LOGS, "wandb/*"))), key=_upload_order):
                self._mirror.push(name, phase)
            for name in sorted(self._mirror.deleted_files(), key=_upload_order, reverse=True):
                self._bucket.delete(name)
                self._mirror.evict(name)
        if self._lease:
            self._delete_orphaned_checkpoint_files()

    def names(self) -> set[str]:
        return {name.partition("/")[0] for name in self._bucket.sizes()}

    def sizes(self, folder: Path) -> dict[str, int]:
        prefix = f"{folder.relative_to(self.path)}/"
        return {name.removeprefix(prefix): size for name, size in self._bucket.sizes(prefix).items()}

    def write_checkpoint_file(self, path: Path, content: list[memoryview]) -> None:
        with (
            tempfile.NamedTemporaryFile(dir=self._mirror.home) as file,
            progress.phase(f"Uploading {path.name}", sum(map(len, content)) / 2**20, "MiB", quiet=True) as phase,
        ):
            file.writelines(content)
            file.flush()
            self._bucket.upload(Path(file.name), str(path.relative_to(self.path)), phase)

    def read_launch_status(self) -> bytes:
        return self._bucket.get(LAUNCH_STATUS)

    def write_launch_status(self, content: bytes | None) -> None:
        if content is None:
            self._bucket.delete(LAUNCH_STATUS, retry=False)
        else:
            self._bucket.put(LAUNCH_STATUS, content)

    @contextlib.contextmanager
    def leased(self, launcher_id: str) -> Iterator[None]:
        self._lease = lease.Lease(self._bucket, launcher_id)
        self._lease_ended = threading.Event()
        threading.Thread(target=self._renew_until, args=(self._lease, self._lease_ended), daemon=True).start()
        try:
            self.discard_mirror()  # an earlier job's, which may hold what the bucket never got
            self.download(*_RECORDS, *_UPDATED_IN_PLACE)
            yield
        finally:
            self.release()

    def release(self) -> None:
        self._lease_ended.set()
        held = self._lease
        self._lease = None
        if held is None:
            return
        with contextlib.suppress(JobError):
            held.check(retry=False)
            self._upload_logs(_LOGS)
        with self._sending:
            held.release()

    def discard_mirror(self) -> None:
        shutil.rmtree(self._mirror.home, ignore_errors=True)

    def download(self, *patterns: str) -> None:
        """Make the mirror's files that match these globs the same as the bucket's."""
        with progress.phase(f"Downloading from {self.location}", unit="MiB", quiet=True) as phase:
            self._mirror.pull(patterns, phase)

    def _upload_logs(self, patterns: tuple[str, ...], *, retry: bool = False) -> None:
        # run.json makes the rest part of a run, so it goes first. In this order, the status is never ahead of the logs.
        for pattern in ("run.json", *patterns):
            for name in matching(self._mirror.local_files(), [pattern]):
                with self._sending:
                    self._mirror.push(name, retry=retry)

    def _renew_until(self, held: lease.Lease, ended: threading.Event) -> None:
        """It shows no progress, which would hide a stall. A failure here is reported by the next write that matters."""
        for renewal in itertools.count(1):
            if ended.wait(lease.RENEW_SECONDS):
                return
            with contextlib.suppress(JobError, OSError):
                with self._sending:
                    if ended.is_set():
                        return
                    held.renew()
                self._upload_logs(_STATUS if renewal % RENEWALS_PER_LOG_UPLOAD else _LOGS)

    def _delete_orphaned_checkpoint_files(self) -> None:
        """Those of checkpoints that were pruned, or never finished."""
        names = self._bucket.sizes("checkpoints")
        for name in matching(names, ["checkpoints/step-*/state-*.safetensors"]):
            if str(Path(name).with_name("manifest.json")) not in names:
                self._bucket.delete(name)


def _upload_order(name: str) -> tuple[int, str]:
    """The completion markers go last."""
    rank = max((rank for rank, pattern in enumerate(_COMPLETION_MARKERS, 1) if matching([name], [pattern])), default=0)
    return rank, name


def open_run(location: str | Path) -> RunFolder:
    """Open a run for reading, with its records as they are now. `location` is a folder or a URL."""
    if not is_bucket(location):
        return RunFolder(location)
    run = BucketRun(str(location), cache_for("view", str(location)))
    run.download(*_RECORDS)
    return run


def subfolders(location: str) -> list[str]:
    """Return the locations of the folders directly in a folder or under a URL, in order."""
    if is_bucket(location):
        return [f"{location.rstrip('/')}/{name}" for name in sorted(Bucket(location).folders())]
    return sorted(str(path) for path in local_path(location).glob("*/"))


def open_for_job(location: str) -> RunFolder:
    """Open a run for one rank of a job. Nothing is read yet. The ranks have a mirror that no reader disturbs."""
    if not is_bucket(location):
        return RunFolder(location)
    return BucketRun(location, cache_for("job", location))


@contextlib.contextmanager
def editing(location: str) -> Iterator[RunFolder]:
    """Open a folder or a URL for one command that writes there, such as `eval` or `export`."""
    if not is_bucket(location):
        yield RunFolder(location)
        return
    cache = cache_for("editing", location)
    cache.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=cache.name, dir=cache.parent) as home:
        run = BucketRun(location, Path(home))
        run.download(*_RECORDS, *_UPDATED_IN_PLACE)
        with run.syncing():
            yield run
