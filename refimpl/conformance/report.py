"""What a run found: one result for each case, and the report that holds them."""

from __future__ import annotations

import enum
import json
import math
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from refimpl.errors import InvalidArgumentError

REPORT_FORMAT = "refimpl-report"
REPORT_VERSION = 1

#: Told ``(done, total, what comes next)`` during a long run.
Progress = Callable[[int, int, str], object]


class Status(enum.StrEnum):
    """How a case ended."""

    PASSED = "passed"
    #: The candidate did something on which sound libraries differ.
    NOTE = "note"
    FAILED = "failed"
    UNSUPPORTED = "unsupported"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Mismatch:
    """The worst element of one wrong tensor."""

    tensor: str
    rank: int
    row: int | None
    #: The global column of a gradient, or the flat index in a collective's output.
    column: int | None
    expected: float
    actual: float
    bound: float
    #: How many elements are wrong, and of how many.
    wrong: int = 1
    of: int = 1


@dataclass(frozen=True)
class Result:
    """The outcome of one case."""

    name: str
    dtype: str
    ranks: int
    status: Status = Status.NOT_RUN
    #: Why it did not pass, where no mismatch says so.
    message: str = ""
    #: What is special about the case's data.
    about: str = ""
    #: Of a collective case's calls, the one that failed.
    call: str = ""
    #: The largest error, as a share of its bound.
    used: float | None = None
    mismatches: tuple[Mismatch, ...] = ()
    notes: tuple[str, ...] = ()
    #: The known mistakes that give the same output.
    matches: tuple[str, ...] = ()
    #: The smallest input found that still fails, with the expected and actual output.
    smallest: dict[str, Any] | None = None
    #: A command that runs this case alone.
    rerun: str = ""
    #: The end of what the candidate printed, and of its traceback.
    output: str = ""

    @property
    def id(self) -> str:
        """The case's stable id, such as ``shard-edges-float32-r2``."""
        return f"{self.name}-{self.dtype}-r{self.ranks}"

    @property
    def is_wrong(self) -> bool:
        """Whether it failed for more than a note."""
        return self.status is Status.FAILED and bool(self.mismatches or self.message)

    def failing(self, message: str, output: str = "") -> Result:
        """Return this result as a failure."""
        return replace(self, status=Status.FAILED, message=message, output=output)

    def noting(self, note: str, strict: bool) -> Result:
        """Return this result with one more note, which under ``strict`` is a failure."""
        status = Status.FAILED if strict or self.status is Status.FAILED else Status.NOTE
        return replace(self, status=status, notes=(*self.notes, note))


@dataclass(frozen=True)
class Report:
    """The results of a run. ``str(report)`` is what the command prints."""

    #: What was judged, and where it ran.
    subject: str
    results: tuple[Result, ...]

    @property
    def counts(self) -> dict[str, int]:
        """The number of cases of each status."""
        counted = Counter(result.status for result in self.results)
        return {status.value: counted[status] for status in Status}

    @property
    def failures(self) -> list[Result]:
        """The cases that failed."""
        return [result for result in self.results if result.status is Status.FAILED]

    @property
    def matches(self) -> list[str]:
        """The known mistakes that explain failures, the one that explains most first."""
        counted = Counter(match for result in self.failures for match in result.matches)
        return [match for match, _ in counted.most_common()]

    @property
    def ok(self) -> bool:
        """Whether no case failed, and at least one answer was held to the reference."""
        return not self.failures and any(result.used is not None for result in self.results)

    def to_json(self) -> str:
        """Return the report as strict JSON, in which NaN and the infinities are strings."""
        document = {
            "format": REPORT_FORMAT,
            "version": REPORT_VERSION,
            "subject": self.subject,
            "ok": self.ok,
            "counts": self.counts,
            "matches": self.matches,
            "results": [{"id": result.id, **asdict(result)} for result in self.results],
        }
        return json.dumps(_spelled(document), indent=1, allow_nan=False) + "\n"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a report that ``--json`` wrote."""
        document = read_versioned(Path(path), REPORT_FORMAT, REPORT_VERSION)
        try:
            return cls(document["subject"], tuple(map(_result, document["results"])))
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"{path} is a damaged report: {error!r}") from None

    def __str__(self) -> str:
        from refimpl.conformance.wording import describe_report  # It imports this module.

        return describe_report(self)


class Malformed(Exception):
    """An answer that is wrong before any value is looked at."""


def check_returned(rank: int, value: Any, **shapes: tuple[int, ...]) -> None:
    """Raise ``Malformed`` unless ``value`` is a list with an array of each of these shapes."""
    if not isinstance(value, list) or len(value) != len(shapes):
        got = f"{len(value)} values" if isinstance(value, list) else value
        got = got if isinstance(got, str) else "one tensor"
        raise Malformed(f"rank {rank} returned {got}, not ({', '.join(shapes)})")
    for (name, shape), array in zip(shapes.items(), value, strict=True):
        if isinstance(array, str | list):
            got = "a list" if isinstance(array, list) else array
            raise Malformed(f"rank {rank}'s {name} must be a tensor, but is {got}")
        if array.shape != shape:
            raise Malformed(
                f"rank {rank}'s {name} has shape {list(array.shape)}, but must have {list(shape)}"
            )


def read_versioned(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """Read a JSON file whose ``format`` is ``kind``, and refuse a version that is too new."""
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != kind:
        raise InvalidArgumentError(f'{path} does not have "format": "{kind}"')
    if document.get("version") not in range(1, newest + 1):
        raise InvalidArgumentError(
            f"{path} has version {document.get('version')!r}, but this refimpl reads up to "
            f"version {newest}; upgrade refimpl"
        )
    return document


def _spelled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spelled(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _result(stored: dict[str, Any]) -> Result:
    def numbers(fields: dict[str, Any], *names: str) -> dict[str, Any]:
        return fields | {key: float(fields[key]) for key in names if isinstance(fields[key], str)}

    fields = numbers(stored, "used")
    del fields["id"]
    fields["status"] = Status(fields["status"])
    fields["notes"], fields["matches"] = tuple(fields["notes"]), tuple(fields["matches"])
    fields["mismatches"] = tuple(
        Mismatch(**numbers(one, "expected", "actual", "bound")) for one in fields["mismatches"]
    )
    return Result(**fields)
