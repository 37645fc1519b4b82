"""The life of a rank: load the candidate, then make the calls that the checker asks for."""

import faulthandler
import os
import signal
import socket
import time
import traceback
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from refimpl.conformance.isolation import loading
from refimpl.conformance.isolation.frameworks import Rank, download
from refimpl.conformance.isolation.messages import Raised, Reply, Request, View, receive, send


def serve(folder: Path, packed: bytes, rank: Rank) -> None:
    """Answer requests until the checker hangs up. ``None`` asks whether the group still works."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # So that the checker can ask where a rank is stuck.
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(str(folder / "ranks"))
        send(line, {"rank": rank.rank, "pid": os.getpid(), "place": rank.place})
        worker = _Worker(rank, packed)
        send(line, _attempt(lambda: loading.describe(worker.candidate)))
        while True:
            send(line, _attempt(worker.perform, receive(line)))


def _attempt(action: Any, *args: Any) -> Any:
    try:
        return action(*args)
    except BaseException as error:  # Even SystemExit is the candidate's result, not our end.
        report = traceback.TracebackException.from_exception(error)
        ours = str(Path(__file__).parent)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
        return Raised(type(error).__name__, str(error), "".join(report.format()))


class _Worker:
    def __init__(self, rank: Rank, packed: bytes) -> None:
        self._rank, self._packed = rank, packed

    @cached_property
    def candidate(self) -> Any:
        return loading.unpack(self._packed)

    @cached_property
    def _adapter(self) -> Any:
        return self.candidate(self._rank.group)

    def perform(self, request: Request | None) -> Reply | int:
        rank = self._rank
        if request is None:
            return rank.count_ranks()
        buffers = {name: rank.upload(array) for name, array in request.buffers.items()}
        tensors: dict[str, Any] = {}

        def argument(value: Any) -> Any:
            if not isinstance(value, View):
                return value
            # In place, `out is x`.
            tensor = tensors.setdefault(repr(value), rank.view(value, buffers))
            return tensor if request.repeats == 1 else rank.tile(tensor, request.repeats)

        # Every rank makes its adapter, even if it has no call to make: that may be collective.
        adapter = self._adapter if isinstance(self.candidate, type) else None
        time.sleep(request.delay)
        began, value = time.monotonic(), None
        for call in request.calls:
            args = [argument(arg) for arg in call.args]
            keywords = {key: argument(arg) for key, arg in call.keywords.items()}
            if call.method:
                value = getattr(adapter, call.method)(*args, **keywords)
            else:
                value = self.candidate(*args, rank.group, **keywords)
        rank.synchronize()
        ended = time.monotonic()
        if request.repeats > 1 and isinstance(value, tuple | list):
            value = [_two_repeats(part, request.repeats) for part in value]
        return Reply(download(value), {k: download(v) for k, v in buffers.items()}, began, ended)


def _two_repeats(tensor: Any, repeats: int) -> Any:
    """All repeats should be alike, so keep only the first and the one that is least like it."""
    if not getattr(tensor, "shape", ()) or tensor.shape[0] % repeats:
        return f"a {type(tensor).__name__} without one entry for each row"
    rows = tensor.shape[0] // repeats
    first = oddest = download(tensor[:rows])
    furthest = 0.0
    for start in range(rows, tensor.shape[0], rows):
        block = download(tensor[start : start + rows])
        if block.tobytes() != first.tobytes():
            gap = np.abs(block.astype(np.float64) - first.astype(np.float64)).max()
            if not gap <= furthest:
                oddest, furthest = block, np.nan_to_num(gap, nan=np.inf)
    return np.concatenate([first, oddest])
