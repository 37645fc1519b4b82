"""Where the threads of one ``local`` communicator meet.

Each rank posts its part of a call to a meeting. The last to arrive has every rank's buffers in
reach, moves the data for all, and lets the others go.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from refimpl.dtypes import Array
from refimpl.errors import CommMismatchError


class Part(NamedTuple):
    """One rank's side of a call."""

    #: Equal on all ranks if their calls match.
    call: str
    out: Array | None
    x: Array | None


@dataclass
class Meeting:
    """One call, and the parts that have been posted to it so far."""

    attendees: Sequence[Hashable]
    parts: dict[Hashable, Part] = field(default_factory=dict)
    over: threading.Event = field(default_factory=threading.Event)
    error: Exception | None = None

    def hold(self, move: Callable[[list[Part]], None]) -> None:
        """Move the data, now that everyone is here."""
        parts = [self.parts[who] for who in self.attendees]
        # A rank that is slow to wake must not keep the others' buffers alive.
        self.parts = {who: Part(part.call, None, None) for who, part in self.parts.items()}
        if len({part.call for part in parts}) > 1:
            rows = "".join(f"\n  {who}: {self.parts[who].call}" for who in self.attendees)
            raise CommMismatchError(f"the ranks made different calls:{rows}")
        move(parts)


class Hub:
    """The meetings of one communicator. A channel's meetings are held in the order of posting."""

    def __init__(self) -> None:
        #: The ranks that have closed their context.
        self.gone: set[int] = set()
        self._lock = threading.Lock()
        self._posted: Counter[tuple[Hashable, Hashable]] = Counter()
        self._open: dict[tuple[Hashable, int], Meeting] = {}

    def post(
        self,
        channel: Hashable,
        attendees: Sequence[Hashable],
        attendee: Hashable,
        part: Part,
        move: Callable[[list[Part]], None],
    ) -> Meeting:
        """Join the channel's next meeting. If this completes it, call ``move`` on all the parts."""
        with self._lock:
            key = channel, self._posted[channel, attendee]
            self._posted[channel, attendee] += 1
            meeting = self._open.get(key) or self._open.setdefault(key, Meeting(attendees))
            meeting.parts[attendee] = part
            if len(meeting.parts) < len(attendees):
                return meeting
            del self._open[key]
        try:
            meeting.hold(move)
        except Exception as error:
            meeting.error = error
        meeting.over.set()
        return meeting
