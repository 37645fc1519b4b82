"""What a debugging tool is told about a device. With no observer, none of it costs anything."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from refimpl.device.stream import Event, Stream
    from refimpl.device.tensor import Tensor


class Observer:
    """Add an instance to ``device.observers``. Each method runs on the caller's thread."""

    def enqueuing(
        self,
        stream: Stream,
        name: str,
        work: Callable[[], object],
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
    ) -> Callable[[], object]:
        """Work is about to pass the door. Return it, or a wrapper to enqueue in its place."""
        return work

    def recorded(self, stream: Stream, event: Event) -> None:
        """``event`` now stands for all that ``stream`` has been given."""

    def stream_waited(self, stream: Stream, event: Event) -> None:
        """Later work on ``stream`` follows ``event``."""

    def host_waiting(self, target: Stream | Event) -> None:
        """The host is about to block until a stream drains, or an event completes."""

    def host_polled(self, event: Event) -> None:
        """The host has asked about ``event``, which is not complete."""

    def host_waited(self, finished: Stream | Event) -> None:
        """The host has seen a stream drain, or an event complete."""

    def host_read(self, tensor: Tensor) -> None:
        """The host is about to read ``tensor``."""

    def allocated(self, tensor: Tensor) -> None:
        """``tensor`` is new memory, usable in the order of ``tensor.storage.home``."""

    def wrapped(self, tensor: Tensor, source: object) -> None:
        """``tensor`` views the memory of ``source``, another library's array."""
