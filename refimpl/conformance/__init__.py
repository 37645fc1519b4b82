"""The checker: is someone else's loss, collective library or operator right, and if not, why?

:func:`check` runs it on cases that are made to expose faults, :func:`compare` judges what it once
computed, and :func:`export_cases` gives the cases to code in another language.
"""

from refimpl.conformance.comparing import compare
from refimpl.conformance.report import Mismatch, Report, Result, Status
from refimpl.conformance.session import check
from refimpl.conformance.testing import case_tests
from refimpl.conformance.vectors import export_cases, verify_cases

__all__ = [
    "Mismatch",
    "Report",
    "Result",
    "Status",
    "case_tests",
    "check",
    "compare",
    "export_cases",
    "verify_cases",
]
