"""Threads that exchange values in rounds, as the lanes of a warp or the ranks of a group do.

One that leaves while others wait is reported at once, so a wrong answer never hangs.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from refimpl.course.experiments import require

#: Offers a value, and returns everyone's offers of this round.
Exchange = Callable[[Any], list[Any]]


def lockstep(size: int, body: Callable[[int, Exchange], Any]) -> tuple[list[Any], list[list[Any]]]:
    """Run ``body(place, exchange)`` in ``size`` threads. Return their results, and the rounds."""
    offers: list[list[Any]] = [[] for _ in range(size)]
    left: set[int] = set()
    errors: list[BaseException] = []
    changed = threading.Condition()

    def run(place: int) -> Any:
        def exchange(value: Any) -> list[Any]:
            with changed:
                offers[place].append(value)
                count = len(offers[place])
                changed.notify_all()
                changed.wait_for(
                    lambda: all(len(made) >= count or p in left for p, made in enumerate(offers))
                )
                require(min(map(len, offers)) >= count, "some made a call that others skipped")
                return [made[count - 1] for made in offers]

        try:
            return body(place, exchange)
        except BaseException as error:
            errors.append(error)
        finally:
            with changed:
                left.add(place)
                changed.notify_all()

    with ThreadPoolExecutor(size) as threads:
        results = list(threads.map(run, range(size)))
    if errors:
        raise errors[0]  # The cause: the others follow from its thread's leaving.
    return results, [list(values) for values in zip(*offers, strict=True)]
