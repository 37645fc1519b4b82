"""What the checker and a rank say to each other: JSON, then the bytes of the arrays in it."""

from __future__ import annotations

import json
import socket
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from refimpl.dtypes import Array

#: On each side of a tensor. It keeps the alignment that an allocator would give.
GUARD_BYTES = 256


class View(NamedTuple):
    """An argument that lies in one of a request's buffers. Distances count elements."""

    buffer: str
    offset: int
    shape: Sequence[int]
    #: From one row to the next, where rows are not adjacent.
    pitch: int | None = None

    @property
    def strides(self) -> list[int]:
        """The step along each axis."""
        dense = [int(np.prod(self.shape[axis + 1 :])) for axis in range(len(self.shape))]
        return dense if self.pitch is None else [self.pitch, *dense[1:]]

    def of(self, buffers: Mapping[str, Array]) -> Array:
        """Return the elements, with no copy."""
        flat = buffers[self.buffer][self.offset :]
        steps = [stride * flat.itemsize for stride in self.strides]
        # as_strided would lose bfloat16's type.
        return np.ndarray(self.shape, flat.dtype, flat.view(np.uint8).data, 0, steps)


class Call(NamedTuple):
    """A call of one of an adapter's methods, or with no ``method`` of the candidate itself."""

    method: str
    args: Sequence[Any]
    keywords: Mapping[str, Any]


class Request(NamedTuple):
    """One rank's part in a case."""

    buffers: dict[str, Array]
    calls: Sequence[Call]
    #: Seconds for which the rank comes late.
    delay: float = 0.0
    #: How often the rank repeats each argument's rows, for a case too large to send.
    repeats: int = 1

    def place(
        self, name: str, values: Array, guard: float, pitch: int | None = None, shift: int = 0
    ) -> View:
        """Add a buffer that has ``values`` in the middle, and ``guard`` all around them."""
        margin = GUARD_BYTES // values.itemsize + shift
        span = values.size if pitch is None else len(values) * pitch
        self.buffers[name] = np.full(span + 2 * margin, guard, values.dtype)
        view = View(name, margin, values.shape, pitch)
        view.of(self.buffers)[...] = values
        return view


class Reply(NamedTuple):
    """What came of a request."""

    #: What the last call returned: arrays, lists of them, or the name of any other type.
    value: Any
    #: The request's buffers, afterwards.
    buffers: dict[str, Array]
    #: When the calls began and ended, on the clock that all processes share.
    began: float
    ended: float


class Raised(NamedTuple):
    """An exception on a rank."""

    kind: str
    text: str
    traceback: str


_RECORDS = {record.__name__: record for record in (View, Call, Request, Reply, Raised)}


def send(line: socket.socket, message: Any) -> None:
    """Send plain values, arrays and the records above."""
    arrays: list[Array] = []

    def spell(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays.append(value)
            return {"$": "array", "dtype": value.dtype.name, "shape": value.shape}
        if type(value) in _RECORDS.values():
            return {"$": type(value).__name__, **spell(value._asdict())}
        if isinstance(value, Mapping):
            return {key: spell(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [spell(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    header = json.dumps(spell(message)).encode()
    line.sendall(len(header).to_bytes(8, "little") + header)
    for array in arrays:
        if array.size:
            line.sendall(np.ascontiguousarray(array, array.dtype.name).view(np.uint8).data)


def receive(line: socket.socket) -> Any:
    """Return the next message, or raise ``EOFError`` if the other side has gone."""

    def rebuild(fields: dict[str, Any]) -> Any:
        kind = fields.pop("$", None)
        if kind != "array":
            return fields if kind is None else _RECORDS[kind](**fields)
        array = np.empty(fields["shape"], fields["dtype"])
        _fill(line, array.reshape(-1).view(np.uint8).data)
        return array

    length = bytearray(8)
    _fill(line, memoryview(length))
    header = bytearray(int.from_bytes(length, "little"))
    _fill(line, memoryview(header))
    return json.loads(header, object_hook=rebuild)


def _fill(line: socket.socket, space: memoryview) -> None:
    while space:
        if not (count := line.recv_into(space)):
            raise EOFError
        space = space[count:]
