"""One candidate under test: which cases it gets, and running them."""

from __future__ import annotations

import importlib.util
import inspect
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from refimpl import dtypes
from refimpl.conformance.adapters import LIBRARIES, READY
from refimpl.conformance.collectives.cases import TYPES
from refimpl.conformance.collectives.suite import AdapterSuite, adapter_cases
from refimpl.conformance.isolation.clock import Clock
from refimpl.conformance.isolation.endings import NoAnswer, Threw
from refimpl.conformance.isolation.frameworks import FRAMEWORKS
from refimpl.conformance.isolation.loading import is_file
from refimpl.conformance.isolation.team import Team
from refimpl.conformance.loss.cases import loss_cases
from refimpl.conformance.loss.suite import LossSuite
from refimpl.conformance.report import Progress, Report, Result, Status
from refimpl.conformance.selection import Types, rank_counts, select
from refimpl.conformance.wording import printable
from refimpl.errors import BackendUnavailableError, InvalidArgumentError

DEFAULT_RANKS = (1, 2, 3, 4)
DEFAULT_TIMEOUT = 60.0


def check(
    candidate: object,
    *,
    framework: str | None = None,
    ranks: int | Iterable[int] = DEFAULT_RANKS,
    dtype: Types = "float32",
    device: str = "cpu",
    cases: str | Iterable[str] = (),
    strict: bool = False,
    large: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress | None = None,
) -> Report:
    """Run the cases on a candidate, in other processes, and report what is wrong and why.

    Args:
        candidate: A loss ``f(logits, labels, upstream, group, *, ...)`` that returns
            ``(loss, grad)``, or a class that adapts collectives or operators. Or its name:
            ``"FILE.py:NAME"``, ``"MODULE:NAME"`` or that of a ready adapter.
        framework: ``"numpy"`` or ``"torch"``. Default: a ready adapter's own, else ``"numpy"``.
        ranks: The numbers of ranks to try.
        dtype: One type, several, or ``"all"``.
        device: ``"cpu"`` or ``"cuda"``.
        cases: Patterns, as in a shell, of which a case's name or id must match one. Default: all.
        strict: Whether a note is a failure.
        large: Whether to add the case in which a shard has more than 2^31 elements.
        timeout: Seconds after which a case has hung.
        progress: Called before each case with ``(done, total, the case's id)``.
    """
    counts = rank_counts(ranks)
    with Session(candidate, framework, device, strict, timeout, counts[0]) as session:
        blanks = plan(session.methods, counts, dtype, cases, large)
        results: list[Result] = []
        for blank in blanks:
            if progress:
                progress(len(results), len(blanks), blank.id)
            results.append(session.run(blank))
        if progress:
            progress(len(blanks), len(blanks), "explaining the failures")
        return Report(session.subject, tuple(session.explain(results)))


def plan(
    methods: Sequence[str] | None,
    ranks: Sequence[int],
    dtype: Types,
    patterns: str | Iterable[str],
    large: bool,
) -> list[Result]:
    """Return a blank result for each case of an adapter with these methods, or of a loss."""
    if methods is None:
        names = [case.name for case in loss_cases(large=True)]
        return select(names, dtypes.FLOATS, ranks, dtype, patterns, large)
    cases = adapter_cases(methods)
    chosen = select(list(cases), TYPES, ranks, dtype, patterns)
    return [blank for blank in chosen if cases[blank.name].applies(blank)]


class Session:
    """A candidate that has been loaded on its ranks. Close it to end them."""

    def __init__(
        self,
        candidate: object,
        framework: str | None,
        device: str,
        strict: bool,
        timeout: float,
        ranks: int,
    ) -> None:
        name = candidate if isinstance(candidate, str) else _name_of(candidate)
        candidate, framework = _resolve(candidate, framework)
        if device not in ("cpu", "cuda"):
            raise InvalidArgumentError(f"device must be cpu or cuda, not {device!r}")
        if not 0 < timeout <= 1e5:
            raise InvalidArgumentError(f"timeout must be above 0 and at most 1e5 s, not {timeout}")
        self._command = ["refimpl", "check", name] if name else []
        self._flags = ["--framework", framework] * (framework != "numpy" and name not in READY)
        self._flags += ["--device", device] * (device != "cpu") + ["--strict"] * strict
        self._flags += ["--timeout", f"{timeout:g}"] * (timeout != DEFAULT_TIMEOUT)
        name = name or getattr(candidate, "__name__", "the candidate")
        self._team = team = Team(candidate, framework, device)
        try:
            _start(team, ranks, name)
            clock = Clock(team, timeout)
            #: An adapter's methods, or ``None`` for a loss.
            self.methods: list[str] | None = team.features.get("methods")
            self._suite: LossSuite | AdapterSuite = (
                LossSuite(clock, team.features, strict)
                if self.methods is None
                else AdapterSuite(clock, self.methods)
            )
        except BaseException:
            team.close()
            raise
        self.subject = f"{name} ({team.place})"

    def run(self, blank: Result) -> Result:
        """Run one case. Whatever the candidate does, this returns."""
        try:
            result = self._suite.run(blank)
        except NoAnswer as error:
            result = error.outcome(blank)
        return (
            replace(result, rerun=self._rerun(blank)) if result.status is Status.FAILED else result
        )

    def explain(self, results: Sequence[Result]) -> list[Result]:
        """Add to the failures what all the cases so far show about them."""
        if not any(result.status is Status.FAILED for result in results):
            return list(results)
        return self._suite.explain(results)

    def close(self) -> None:
        """End the ranks."""
        self._team.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _rerun(self, case: Result) -> str:
        if self._command:
            return shlex.join([*self._command, *self._flags, "--case", case.id])
        return f"check(..., cases={case.id!r})"


def _resolve(candidate: object, framework: str | None) -> tuple[object, str]:
    """Look up a ready adapter, and refuse what can be seen to be wrong without running it."""
    if isinstance(candidate, str) and candidate in READY:
        file, name = READY[candidate]
        ready = LIBRARIES[file]
        if framework not in (None, ready.framework):
            raise InvalidArgumentError(f"{candidate} is written for --framework {ready.framework}")
        if importlib.util.find_spec(ready.module) is None:
            raise BackendUnavailableError(f"{candidate} needs `pip install {ready.package}`")
        candidate, framework = f"refimpl.conformance.adapters.{file}:{name}", ready.framework
    if isinstance(candidate, str):
        place, _, name = candidate.rpartition(":")
        if not place or not name:
            raise InvalidArgumentError(
                f"name the candidate as FILE.py:NAME or MODULE:NAME, not {candidate!r}; "
                f"or choose a ready adapter: {', '.join(READY)}"
            )
        if is_file(place) and not Path(place).expanduser().is_file():
            raise InvalidArgumentError(f"there is no file {printable(place)}")
    if (framework := framework or "numpy") not in FRAMEWORKS:
        raise InvalidArgumentError(f"framework must be numpy or torch, not {framework!r}")
    if importlib.util.find_spec(framework) is None:
        raise BackendUnavailableError("--framework torch needs PyTorch; install the torch extra")
    return candidate, framework


def _name_of(candidate: object) -> str:
    """Return ``FILE.py:NAME`` if that would give this candidate, and else nothing."""
    module, name = inspect.getmodule(candidate), getattr(candidate, "__name__", "")
    path = getattr(module, "__file__", None)
    # Loading a script would run it again.
    if not path or getattr(module, name, None) is not candidate or module.__name__ == "__main__":  # type: ignore[union-attr]
        return ""
    near = Path(path).is_relative_to(Path.cwd())
    return f"{Path(path).relative_to(Path.cwd()) if near else path}:{name}"


def _start(team: Team, ranks: int, name: str) -> None:
    try:
        team.start(ranks)
    except NoAnswer as error:
        ours = isinstance(error, Threw) and "InvalidArgumentError" in str(error)
        reason = error.text if ours else f"{error}\n{error.output}"  # type: ignore[attr-defined]
        raise InvalidArgumentError(printable(f"cannot load {name}: {reason}".strip())) from None
