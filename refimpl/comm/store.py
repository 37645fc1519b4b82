"""The key-value store through which ranks find each other, before they have a communicator."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence

from refimpl.errors import CommTimeoutError, InvalidArgumentError

#: Seconds that a wait on a peer may last, unless the user says otherwise. Paddle's default.
DEFAULT_TIMEOUT = 30 * 60.0


class Store(ABC):
    """Maps text keys to bytes, for all ranks of a job. ``timeout`` bounds each wait, in seconds."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.timeout = timeout

    @abstractmethod
    def set(self, key: str, value: bytes) -> None:
        """Set ``key``, and wake those who wait for it."""

    @abstractmethod
    def add(self, key: str, amount: int) -> int:
        """Add to the integer at ``key`` in one step, and return the sum. A missing key is 0."""

    @abstractmethod
    def fetch(self, key: str, timeout: float) -> bytes | None:
        """Return the value of ``key``, or ``None`` if it is not set within ``timeout`` seconds."""

    @abstractmethod
    def close(self) -> None:
        """Release this rank's end of the store."""

    def get(self, key: str, timeout: float | None = None) -> bytes:
        """Wait for ``key``, and return its value."""
        timeout = self.timeout if timeout is None else timeout
        value = self.fetch(key, timeout)
        if value is None:
            raise CommTimeoutError(f"no rank set the key {key!r} within {timeout:g} s")
        return value

    def check(self, key: str) -> bool:
        """Tell, without waiting, whether ``key`` is set."""
        return self.fetch(key, 0) is not None

    def wait(self, keys: str | Sequence[str], timeout: float | None = None) -> None:
        """Wait for a key, or for each of several."""
        for key in [keys] if isinstance(keys, str) else keys:
            self.get(key, timeout)


class MemoryStore(Store):
    """A store for ranks that are threads of one process."""

    def __init__(self, timeout: float = DEFAULT_TIMEOUT) -> None:
        super().__init__(timeout)
        self._values: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def set(self, key: str, value: bytes) -> None:
        with self._changed:
            self._values[key] = bytes(value)
            self._changed.notify_all()

    def add(self, key: str, amount: int) -> int:
        with self._changed:
            try:
                total = int(self._values.get(key, b"0")) + amount
            except ValueError:
                raise InvalidArgumentError(f"the value of {key!r} is not an integer") from None
            self.set(key, str(total).encode())
            return total

    def fetch(self, key: str, timeout: float) -> bytes | None:
        with self._changed:
            self._changed.wait_for(lambda: key in self._values, timeout)
            return self._values.get(key)

    def close(self) -> None:
        """There is nothing to release."""
