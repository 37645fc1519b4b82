"""What the lessons in ``tutorials/`` share: pictures, planted bugs and the exercises' checks.

It is part of the package so that a lesson runs wherever it is downloaded to. It serves the course
alone, and may change with it.
"""

from refimpl.course.exercises import check, why_wrong
from refimpl.course.experiments import best_device, caught, compare, open_gpu, pretend
from refimpl.course.pictures import figure, show

__all__ = [
    "best_device",
    "caught",
    "check",
    "compare",
    "figure",
    "open_gpu",
    "pretend",
    "show",
    "why_wrong",
]
