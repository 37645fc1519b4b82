"""Where a simulated thread is in its kernel's source, and how a message says so."""

import dis
import linecache
import sys
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias

from refimpl.errors import RefimplError

#: A global of the kernel's functions, and of no function of the simulator.
KERNEL_CODE = "__simulated__"
_INLINE_CACHE = dis.opmap["CACHE"]

#: The instruction that a thread is at, then the calls that led there, out to the kernel's own.
Site: TypeAlias = tuple[tuple[CodeType, int], ...]


class KernelError(RefimplError, AssertionError):
    """A kernel did what a GPU refuses, or leaves undefined."""


class Line(NamedTuple):
    """A line of a kernel's source."""

    file: str
    number: int

    @property
    def text(self) -> str:
        """What it says, or nothing if the source was not kept."""
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.number}"


def kernel_frames() -> list[FrameType]:
    """Return the calling thread's frames of kernel code, from the innermost out."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if KERNEL_CODE in frame.f_globals:
            frames.append(frame)
        frame = frame.f_back
    return frames


def here() -> Site:
    """Return the calling thread's site."""
    return tuple([(frame.f_code, _instruction(frame)) for frame in kernel_frames()])


def _instruction(frame: FrameType) -> int:
    """Return where a frame's instruction starts. Once it is hot, Python 3.12 points behind that."""
    at, code = frame.f_lasti, frame.f_code.co_code
    while code[at] == _INLINE_CACHE:
        at -= 2
    return at


def line_of(code: CodeType, offset: int) -> Line:
    """Return the line of an instruction."""
    number = next(number for start, end, number in code.co_lines() if start <= offset < end)
    return Line(code.co_filename, number or code.co_firstlineno)


def quote(site: Site) -> str:
    """Name a site's line and its callers', and show its text on a line of its own."""
    line, *callers = (line_of(*step) for step in site)
    place = ", called from ".join(map(str, (line, *callers)))
    return f"{place}\n    {line.text}" if line.text else place
