"""Shares the scores of the teacher and of the untrained student between sibling runs."""

import itertools
import logging
from pathlib import Path

from linearard_dist.evaluation import results
from linearard_dist.runs import reuse
from linearard_dist.runs.folder import RunFolder

MAX_SIBLINGS = 8  # the newest. Each one's eval.json is parsed

log = logging.getLogger(__name__)


class SharedScores:
    """Rank 0 makes one before its job evaluates. The evaluator decides by its own keys which records it takes.

    Args:
        run: the job's output.
        key: a hash of the base model and of what it is evaluated on. Siblings with another are not read.

    Attributes:
        sources: the siblings to reuse. A run that has an eval.json of its own has none.
    """

    def __init__(self, run: RunFolder, key: str) -> None:
        self._path = run.evaluation
        self._key = key
        self.sources: list[Path] = []
        is_new = not self._path.exists()
        if is_new:
            offering = (sibling for sibling, _ in reuse.from_siblings(run.path, [Path(results.NAME)], key))
            # The evaluator would also read a sibling's earlier evaluations, which no checksum covers.
            verified = (sibling for sibling in offering if not (sibling / results.EARLIER).exists())
            self.sources = list(itertools.islice(verified, MAX_SIBLINGS))
        # The job keeps the records that it finds in its folder, and other code may have measured them.
        self._may_offer = is_new or reuse.read_offered(self._path, key) is not None

    def keep(self, evaluation: results.Results) -> None:
        """Say what the job's first `evaluation` has reused, and store it, so that the run needs no sibling again."""
        origins = {entry["key"]: sibling for sibling in self.sources for entry in results.measured_in(sibling)}
        for role, entry in evaluation["models"].items():
            if entry["key"] in origins:
                log.info("Reusing the %s's scores from %s", results.LABELS[role], origins[entry["key"]])
        if self.sources:
            results.write(self._path, evaluation)
        self.offer()

    def offer(self) -> None:
        """Let siblings reuse eval.json as it is now."""
        if self._may_offer and self._path.exists():
            reuse.offer(self._path, self._key)
