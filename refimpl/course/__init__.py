"""What the lessons in ``tutorials/`` share: pictures, planted bugs and the exercises' checks.

It is part of the package so that a lesson runs wherever it is downloaded to. It serves the course
alone, and may change with it.
"""

from refimpl.course.exercises import check, why_wrong
from refimpl.course.experiments import caught, compare, device_kind, open_gpu, pretend, say
from refimpl.course.pictures import figure, mark, show

__all__ = [
    "caught",
    "check",
    "compare",
    "device_kind",
    "figure",
    "mark",
    "open_gpu",
    "pretend",
    "say",
    "show",
    "why_wrong",
]
