"""Apart from the Ray launcher, so that the process that holds it starts without importing torch."""

from typing import Any


class Mailbox:
    """An actor beside the driver, for one attempt: settings, names, a stop request, and the first failure."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def put(self, key: str, value: Any) -> None:
        self._values.setdefault(key, value)

    def get(self, key: str) -> Any:
        return self._values.get(key)
