"""Token ids, with what is known about each."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from linearard_dist.data.documents import Messages

UNSCORED = 1  # `lm` does not count the token
BOUNDARY = 2  # attention does not reach back past the token


@dataclass(frozen=True)
class Packed:
    ids: np.ndarray  # [T] int32
    marks: np.ndarray  # [T] uint8, of the flags above
    chats: tuple[tuple[int, int, Messages], ...] = ()  # (start, stop, messages) of those that are here in full

    @classmethod
    def of(cls, ids: Iterable[int] | np.ndarray) -> "Packed":
        array = np.asarray(ids, np.int32)
        return cls(array, np.zeros(len(array), np.uint8))

    @classmethod
    def join(cls, parts: Iterable["Packed"]) -> "Packed":
        parts = [cls.of([]), *parts]
        offsets = np.cumsum([0, *map(len, parts)]).tolist()
        chats = [(at + a, at + b, chat) for at, part in zip(offsets, parts, strict=False) for a, b, chat in part.chats]
        return cls(np.concatenate([p.ids for p in parts]), np.concatenate([p.marks for p in parts]), tuple(chats))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, cut: slice) -> "Packed":
        start, stop, _ = cut.indices(len(self))
        chats = tuple((a - start, b - start, chat) for a, b, chat in self.chats if start <= a and b <= stop)
        return Packed(self.ids[cut], self.marks[cut], chats)

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.ids.data)
        if self.marks.any():
            digest.update(self.marks.data)
        return digest.hexdigest()
