"""Results as plain text."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable

from refimpl.conformance.report import Mismatch, Report, Result, Status

#: Failures are shown in full once for each cause, and for this many causes.
SHOWN_CAUSES = 6


def cause(result: Result) -> tuple[str, ...]:
    """Return a key that failures share when they probably have one cause."""
    kind = result.message.partition(" raised ")[2].partition(":")[0] or result.message
    wording = re.sub(r"[-+]?\d[-+.e\d]*", "", kind)
    tensors = (one.tensor.rstrip("0123456789") for one in result.mismatches)
    notes = () if result.mismatches or result.message else result.notes
    return (result.call.partition(" ")[0], *(result.matches or (wording, *tensors, *notes)))


def describe_report(report: Report) -> str:
    """Give each cause of failure once, then the notes, what did not run, and the totals."""
    causes = defaultdict(list)
    for result in report.failures:
        causes[cause(result)].append(result)
    blocks = [report.subject]
    for first, *others in list(causes.values())[:SHOWN_CAUSES]:
        also = f"\n  likewise: {_some(others)}" if others else ""
        blocks.append(describe_result(first) + also)
    if rest := [result for group in list(causes.values())[SHOWN_CAUSES:] for result in group]:
        blocks.append(f"also FAILED: {_some(rest)}")

    remarks = defaultdict(list)
    for result in report.results:
        if result.status is Status.NOTE:
            for note in result.notes:
                remarks[f"note: {note}"].append(result)
        elif result.status in (Status.UNSUPPORTED, Status.NOT_RUN):
            remarks[f"{result.status}: {result.message}"].append(result)
    if remarks:
        blocks.append("\n".join(f"{text} ({_some(group, 2)})" for text, group in remarks.items()))
    return printable("\n\n".join([*blocks, _totals(report)]))


def describe_result(result: Result) -> str:
    """Say all that is known of one case."""
    lines = [f"call: {result.call}"] if result.call else []
    lines += [result.message] if result.message else []
    lines += map(_mismatch, result.mismatches)
    lines += (f"matches: {match}" for match in result.matches)
    lines += (f"note: {note}" for note in result.notes)
    if result.about and not result.matches:
        lines.append(f"about this case: {result.about}")
    if result.smallest:
        lines.append("smallest failing input:")
        lines += (f"  {key} = {_short(_spelled(value))}" for key, value in result.smallest.items())
    if result.output:
        lines += ["its output:", textwrap.indent(result.output, "  | ")]
    if result.rerun:
        lines.append(f"rerun: {result.rerun}")
    body = textwrap.indent("\n".join(lines), "  ")
    return printable(f"{result.status.upper()} {result.id}\n{body}")


def _mismatch(one: Mismatch) -> str:
    column = "element" if one.row is None else "column"
    axes = (("rank", one.rank), ("row", one.row), (column, one.column))
    where = ", ".join(f"{axis} {index}" for axis, index in axes if index is not None)
    expected, actual = f"{one.expected:.9g}", f"{one.actual:.9g}"
    if expected == actual or isinstance(one.expected, int):
        expected, actual = repr(one.expected), repr(one.actual)
    within = f"within {one.bound:.2g}" if one.bound else "exactly"
    return (
        f"{one.tensor} on {where}: expected {expected} {within}, got {actual} "
        f"({one.wrong} of {one.of} wrong)"
    )


def _totals(report: Report) -> str:
    words = {"note": "passed with a note"}
    counted = ", ".join(f"{n} {words.get(key, key)}" for key, n in report.counts.items() if n)
    verdict = "PASSED" if report.ok else "FAILED" if report.failures else "NOTHING WAS CHECKED"
    lines = [f"{verdict}: {counted or 'no cases'}"]
    sound = [one for one in report.results if one.used and one.status is not Status.FAILED]
    if sound:
        closest = max(sound, key=lambda result: result.used or 0)
        lines.append(f"The closest pass used {closest.used:.0%} of its bound ({closest.id}).")
    return "\n".join(lines + [f"matches: {match}" for match in report.matches])


def _some(results: Iterable[Result], shown: int = 4) -> str:
    ids = [result.id for result in results]
    return ", ".join(ids[:shown]) + (f" and {len(ids) - shown} more" if len(ids) > shown else "")


def _spelled(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    return f"{value:.9g}" if isinstance(value, float) else str(value)  # Enough for any float32.


def _short(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:120]} ... {text[-60:]}"


def printable(text: str) -> str:
    """Keep a candidate's messages and the user's file names from steering the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
