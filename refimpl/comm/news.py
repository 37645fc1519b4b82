"""How ranks hear of each other's end.

The store holds one log for the job, and every rank follows it on a thread. A rank posts that it
has failed, or that it has left and which calls it had made by then. For a rank that is killed or
cut off, the store's server posts the words that the rank left with it. All ranks read the same
order, so all blame the same first failure.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

from refimpl.comm.store import Store
from refimpl.errors import PeerFailedError, RefimplError

if TYPE_CHECKING:
    from refimpl.comm.world import World

#: What the store can tell of a rank whose connection has ended.
VANISHED = "was killed, crashed or was cut off"

_LOG = "news"
_POLL_SECONDS = 0.2
_STOP_SECONDS = 2.0
_MAX_REASON = 2000


class News(NamedTuple):
    """One rank's end."""

    #: ``None`` stands for a launcher.
    rank: int | None
    #: What happened to it, such as ``"raised KeyError"``, or ``None`` if it left in good order.
    failure: str | None
    #: Its ``World.calls_made``.
    calls_made: Mapping[str, Mapping[str, int]]

    @staticmethod
    def of_error(rank: int, error: BaseException) -> News:
        """Describe a rank that has raised ``error``."""
        return News(rank, f"raised {type(error).__name__}: {error}".removesuffix(": "), {})

    def __str__(self) -> str:
        who = "the launcher" if self.rank is None else f"rank {self.rank}"
        return f"{who} {self.failure or 'left'}"

    def __bytes__(self) -> bytes:
        failure = self.failure and self.failure[:_MAX_REASON]
        return json.dumps([self.rank, failure, self.calls_made]).encode()

    def post(self, store: Store) -> None:
        """Tell all ranks."""
        store.post(_LOG, bytes(self))

    def try_to_post(self, store: Store) -> None:
        """Tell all ranks, without hiding the error in hand. If the store is lost they know that."""
        with contextlib.suppress(RefimplError):
            self.post(store)

    def post_when_gone(self, store: Store) -> contextlib.AbstractContextManager[object]:
        """Have the store tell all ranks when this process dies, or leaves a ``with`` block."""
        return store.post_when_gone(_LOG, bytes(self))

    @staticmethod
    def read(store: Store, number: int, timeout: float) -> News | None:
        """Return the item with this number, counting from 1, if it is posted in time."""
        item = store.fetch(f"{_LOG}/{number}", timeout)
        return None if item is None else News(*json.loads(item))

    @staticmethod
    def first_failure(store: Store) -> News | None:
        """Return the failure that the others followed from, if there has been one."""
        items = (News.read(store, number, 0) for number in itertools.count(1))
        return next(news for news in items if news is None or news.failure)


class Listener:
    """Follows the news for one rank, until all ranks have left or one has failed.

    Use it in a ``with`` block, whose end stops it.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._stopping = False
        self._last_words = contextlib.ExitStack()
        self._last_words.enter_context(News(world.rank, VANISHED, {}).post_when_gone(world.store))
        self._thread = threading.Thread(target=self._follow, name="refimpl news", daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> bool:
        """Wait for the job to end, well or badly, and tell whether it has."""
        self._thread.join(min(seconds, threading.TIMEOUT_MAX))
        return not self._thread.is_alive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self.wait(_STOP_SECONDS)

    def _follow(self) -> None:
        world, number = self._world, 1
        try:
            with self._last_words:
                while len(world.departed) < world.size and not self._stopping:
                    if news := News.read(world.store, number, _POLL_SECONDS):
                        if news.failure or news.rank is None:
                            raise PeerFailedError(str(news))
                        world.departed.setdefault(news.rank, news.calls_made)
                        number += 1
                    world.check_departed()
        except RefimplError as error:
            world.fail(error)
