"""How much to measure: the recipe's `eval` section, with its gaps filled to suit the machine and the model."""

import dataclasses
from dataclasses import dataclass

from linearard_dist.config.evaluation import TASKS, Eval

CPU_MAX_LENGTH = 512
LARGE_MODEL = 1e9


@dataclass(frozen=True)
class Suite:
    native_length: int
    target_length: int
    seed: int
    short_len: int
    short_windows: int
    long_len: int
    long_windows: int
    lengths: tuple[int, ...]
    tasks: tuple[str, ...]
    samples: int  # for each task at each length

    @property
    def text_tokens(self) -> int:
        return max(self.short_len * self.short_windows, self.long_len * self.long_windows, self.long_len)

    @property
    def bin_len(self) -> int:
        """Half the native length where possible, so that the teacher has as much again for context."""
        return max(min(self.native_length // 2, self.long_len // 4), 2)

    def fitted(self, tokens: int) -> "Suite":
        """With fewer or shorter windows if the held-out text is too short for all. No token is scored twice."""
        short_len, long_len = min(self.short_len, tokens), min(self.long_len, tokens)
        return dataclasses.replace(
            self,
            short_len=short_len,
            short_windows=min(self.short_windows, tokens // short_len),
            long_len=long_len,
            long_windows=min(self.long_windows, tokens // long_len),
        )


def size_suite(wanted: Eval, native: int, target: int, device_type: str, parameters: int) -> Suite:
    lengths: tuple[int, ...]
    tasks: tuple[str, ...]
    if device_type == "cpu":
        lengths = (min(target, CPU_MAX_LENGTH),)
        short_len, short_windows, long_windows, samples, tasks = 256, 8, 2, 5, TASKS[:1]
    else:
        lengths = tuple(target // part for part in (8, 4, 2, 1) if part == 1 or target // part >= CPU_MAX_LENGTH)
        short_len, short_windows, long_windows, samples, tasks = (
            2048,
            64,
            4,
            10 if parameters > LARGE_MODEL else 20,
            TASKS,
        )
    lengths = tuple(sorted(set(wanted.lengths or lengths)))
    return Suite(
        native_length=native,
        target_length=target,
        seed=wanted.seed,
        short_len=min(wanted.short_len or short_len, native),
        short_windows=wanted.short_windows or short_windows,
        long_len=lengths[-1],
        long_windows=long_windows if wanted.long_windows is None else wanted.long_windows,
        lengths=lengths,
        tasks=tasks if wanted.tasks is None else tuple(dict.fromkeys(wanted.tasks)),
        samples=samples if wanted.samples is None else wanted.samples,
    )
