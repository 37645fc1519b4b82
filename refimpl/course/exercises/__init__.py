"""The check of each lesson's exercise. All run on the CPU.

A check calls the learner's function, and raises ``AssertionError`` with what is wrong.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.course.exercises import arithmetic, kernels, messages, ordering, planning
from refimpl.course.experiments import say
from refimpl.errors import InvalidArgumentError, RefimplError

NOT_ANSWERED = "the function still raises NotImplementedError"

_CHECKS: dict[int, Callable[[Any], None]] = {
    1: arithmetic.temperature,
    2: arithmetic.entropy_merge,
    3: kernels.gradient_kernel,
    4: kernels.warp_argmax,
    5: ordering.pipeline,
    6: messages.butterfly,
    7: ordering.store_barrier,
    8: ordering.two_buckets,
    9: messages.predictions,
    10: messages.gathered_rows_backward,
    11: planning.waits,
    12: planning.all_to_all,
    13: messages.whole_loss,
}


def why_wrong(lesson: int, answer: Any) -> str | None:
    """Return what is wrong with an answer to a lesson's exercise, or ``None`` if it is right.

    A slip in the answer itself, such as a ``NameError``, is raised, since its traceback helps.
    """
    if lesson not in _CHECKS:
        raise InvalidArgumentError(f"the lessons are 1 to {len(_CHECKS)}, not {lesson!r}")
    try:
        with np.errstate(all="ignore"):
            _CHECKS[lesson](answer)
    except NotImplementedError:
        return NOT_ANSWERED
    except (AssertionError, RefimplError) as error:
        return str(error)
    return None


def check(lesson: int, answer: Any) -> None:
    """Print whether an answer to a lesson's exercise is right."""
    reason = why_wrong(lesson, answer)
    say(f"Exercise {lesson}: " + ("right." if reason is None else f"not yet: {reason}"))
