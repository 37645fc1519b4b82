"""The device interface: tensors, events, streams and the context that owns them.

Every layer above is written against these classes, and so runs on a GPU and on the CPU. Each class
refers to the others, as a tensor does to its context and a context to its streams.

A stream runs its work in order, asynchronously to the host. Two streams have no order between them
until one waits for an event that was recorded on the other. All work goes through
:meth:`Stream.enqueue`, which is told what the work reads and writes. That is all it takes to keep
buffers alive, to find races and to draw a timeline.
"""

from __future__ import annotations

import itertools
import math
import numbers
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from time import monotonic, sleep
from types import EllipsisType
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from refimpl.device import faults, interop
from refimpl.device.layout import (
    Shape,
    as_shape,
    check_allocation,
    collapse,
    dense_strides,
    extent,
    may_repeat,
)
from refimpl.dtypes import Array, DType, as_dtype
from refimpl.errors import InvalidArgumentError

#: How long back-pressure waits for a stream that makes no progress: while the calc stream is idle,
#: and while that is stuck too. See :meth:`Stream._throttle`.
STALL_SECONDS = (5.0, 60.0)
_MIN_MARKS = 4
_BASIC_INDEX = slice, int, np.integer, EllipsisType
_NO_VALUE = "a Tensor has no value on the host; call .numpy(), which waits for the stream"
_stream_numbers = itertools.count()


class Storage:
    """Memory that tensors view. It is released when the last of them goes.

    ``home`` is the stream in whose order the memory is released, so work on that stream may
    outlive the tensors. It is ``None`` for memory that another library releases when it likes.
    """

    __slots__ = ("__weakref__", "counted_by", "home", "nbytes", "owner", "writable", "write_log")

    def __init__(
        self, owner: object, home: Stream | None = None, writable: bool = True, nbytes: int = 0
    ) -> None:
        self.owner = owner
        self.home = home
        self.writable = writable
        self.nbytes = nbytes
        #: A bit for each stream that has counted ``nbytes`` towards its back-pressure.
        self.counted_by = 0
        #: The version at which each view was last written, the newest last. While it is ``None``
        #: a write needs no attention, so read-only memory has one from the start.
        self.write_log: dict[tuple[int, DType, Shape, Shape], int] | None = None if writable else {}


@lru_cache(maxsize=1024)
def _size_and_strides(shape: Shape) -> tuple[int, Shape]:
    return math.prod(shape), dense_strides(shape)


# Views are taken of the same few tensors again and again. With no owner, these keep nothing alive.
_array_at = lru_cache(maxsize=256)(interop.array_at)


class Tensor:
    """An array on a device. Make one with ``device.array``, ``device.wrap`` or ``device.empty``.

    It does no arithmetic. Indexing, ``reshape`` and ``transpose`` give views of the same memory.
    """

    __slots__ = (
        "address", "device", "dtype", "is_contiguous", "shape", "size", "storage", "strides"
    )  # fmt: skip

    def __init__(
        self,
        device: DeviceContext,
        storage: Storage,
        address: int,
        dtype: DType,
        shape: Shape,
        strides: Shape | None = None,
    ) -> None:
        self.device = device
        self.storage = storage
        self.address = address
        self.dtype = dtype
        self.shape = shape
        self.size, dense = _size_and_strides(shape)
        self.strides = dense if strides is None else strides
        self.is_contiguous: bool = (
            strides is None
            or strides == dense
            or self.size <= 1
            or collapse(shape, strides) == [(self.size, 1)]
        )

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes in the elements, not counting gaps between them."""
        return self.size * self.dtype.itemsize

    def numpy(self) -> Array:
        """Wait for the calc stream, then return a copy on the host."""
        return self.device.to_host(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Wait for all the device's streams, so that a wrapped array's own library may use it."""
        if error_type is None:  # After an error, a peer may never come to a pending call.
            self.device.synchronize()

    def reshape(self, *shape: int | Shape) -> Tensor:
        """View a contiguous tensor with another shape. One length may be -1."""
        if not self.is_contiguous:
            raise InvalidArgumentError(f"cannot reshape {self}: it is not contiguous")
        view = self._view(lambda array: array.reshape(*shape))
        view.strides = dense_strides(view.shape)  # NumPy gives an axis of length 1 any stride.
        return view

    def transpose(self, *axes: int) -> Tensor:
        """View the axes in the given order, or reversed if none is given."""
        return self._view(lambda array: array.transpose(*axes))

    def __getitem__(
        self, index: int | slice | EllipsisType | tuple[int | slice | EllipsisType, ...]
    ) -> Tensor:
        """View a part, chosen by integers, slices and ``...`` as in NumPy."""
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            if not isinstance(part, _BASIC_INDEX) or isinstance(part, bool):
                raise InvalidArgumentError(
                    f"index a tensor by integers, slices and ..., not {index!r}"
                )
        # With an ellipsis NumPy always returns a view, and so never reads an element.
        parts = parts if ... in parts else (*parts, ...)
        return self._view(lambda array: array[parts])

    def __iter__(self) -> NoReturn:
        raise TypeError("a Tensor is not iterable; index it, or call .numpy()")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        # NumPy would otherwise wrap the tensor as one object, and compare it unequal to all.
        raise TypeError("a Tensor is not a host array; call .numpy(), which waits for the stream")

    def __bool__(self) -> NoReturn:
        raise TypeError(_NO_VALUE)

    __int__ = __float__ = __bool__

    def __eq__(self, other: object) -> bool:
        """Compare tensors by identity. Refuse a number, to which every tensor would be unequal."""
        if isinstance(other, numbers.Number | np.generic | np.ndarray | list):
            raise TypeError(_NO_VALUE)
        return self is other

    __hash__ = object.__hash__

    def watch(self) -> int:
        """Start logging the writes to this tensor's storage, and return its version counter."""
        log = self.storage.write_log
        if log is None:
            log = self.storage.write_log = {}
        return next(reversed(log.values())) if log else 0

    def written_since(self, version: int) -> bool:
        """Tell whether a write to any of this view was enqueued after :meth:`watch` gave that."""
        if self.watch() == version:
            return False
        assert self.storage.write_log
        for layout, written in reversed(self.storage.write_log.items()):
            if written <= version:
                break
            if self.overlaps(Tensor(self.device, self.storage, *layout)):
                return True
        return False

    def log_write(self, name: str) -> None:
        """Advance the version counter for the work called ``name``, or refuse read-only memory."""
        if not self.storage.writable:
            check_writable(f"an output of {name}", self)
        version, log = self.watch() + 1, self.storage.write_log
        assert log is not None
        layout = self.address, self.dtype, self.shape, self.strides
        log.pop(layout, None)
        log[layout] = version

    def byte_range(self) -> tuple[int, int]:
        """Return the half-open range of addresses from the lowest element to the highest."""
        low, high = (0, self.size) if self.is_contiguous else extent(self.shape, self.strides)
        return self.address + low * self.dtype.itemsize, self.address + high * self.dtype.itemsize

    def overlaps(self, other: Tensor) -> bool:
        """Tell whether the two tensors share any byte."""
        (start, stop), (other_start, other_stop) = self.byte_range(), other.byte_range()
        if max(start, other_start) >= min(stop, other_stop):
            return False
        return np.shares_memory(self.unsafe_view(), other.unsafe_view())

    def is_same_view(self, other: Tensor) -> bool:
        """Tell whether each index names the same element in both tensors."""
        if (self.address, self.dtype, self.shape) != (other.address, other.dtype, other.shape):
            return False
        return self.strides == other.strides or (self.is_contiguous and other.is_contiguous)

    def unsafe_view(self) -> Array:
        """Return a NumPy array at this address, with no copy and no wait.

        It is for work that runs on a CPU stream. Reading a GPU tensor through it crashes.
        """
        return interop.array_at(self.address, self.dtype, self.shape, self.strides, self.storage)

    def __dlpack__(self, **options: Any) -> object:
        """Wait for all the device's streams, then export the memory by DLPack."""
        place = self.__dlpack_device__()
        if options.get("copy") or tuple(options.get("dl_device") or place) != place:
            raise BufferError(f"a Tensor exports only a view, on {self.device.name}; copy it after")
        self.device.synchronize()
        owner = self.device.export(self.storage)
        array = interop.array_at(self.address, self.dtype, self.shape, self.strides, owner)
        array.flags.writeable = self.storage.writable
        return interop.to_dlpack(array, place, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return interop.DEVICE_TYPES[self.device.kind], self.device.index

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError("a Tensor cannot leave its rank's process; send tensor.numpy()")

    def __repr__(self) -> str:
        strides = "" if self.is_contiguous else f", strides={self.strides}"
        return f"Tensor({self.dtype.name}{list(self.shape)}{strides}, {self.device.name})"

    def _view(self, change: Callable[[Any], Array]) -> Tensor:
        """Let NumPy work out a view. It only does arithmetic on the address."""
        try:
            view = change(_array_at(self.address, self.dtype, self.shape, self.strides, None))
        except (IndexError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"cannot take that view of {self}: {error}") from None
        address = view.ctypes.data if view.size else self.address
        strides = tuple([stride // view.itemsize for stride in view.strides])
        return Tensor(self.device, self.storage, address, self.dtype, view.shape, strides)


def check_tensor(name: str, tensor: object, device: DeviceContext | None = None) -> Tensor:
    """Return the argument called ``name`` if it is a tensor, and on ``device`` if one is given."""
    if not isinstance(tensor, Tensor):
        other_way = ", or call refimpl.torch" if interop.package_of(tensor) == "torch" else ""
        raise InvalidArgumentError(
            f"{name} must be a refimpl Tensor, not {interop.type_name(tensor)}; "
            f"make one with device.array(...) or device.wrap(...){other_way}"
        )
    if device is not None and tensor.device is not device:
        raise InvalidArgumentError(
            f"{name} belongs to another device context ({tensor.device.name}) than this call's "
            f"({device.name}); make all of a call's tensors with one, such as group.device"
        )
    return tensor


def check_writable(name: str, tensor: Tensor) -> None:
    """Refuse an output that is read-only, or in which two indices name one element."""
    if not tensor.storage.writable:
        raise InvalidArgumentError(
            f"{name} is read-only, like the array that it wraps; copy that with device.array(...)"
        )
    if not tensor.is_contiguous and may_repeat(tensor.shape, tensor.strides):
        raise InvalidArgumentError(f"{name} overlaps itself, so it cannot be written: {tensor}")


class Event(ABC):
    """A point in a stream. Recording it again moves it; one never recorded counts as reached."""

    __slots__ = ("__weakref__", "device", "recorded", "timing")

    def __init__(self, device: DeviceContext, timing: bool) -> None:
        self.device = device
        self.timing = timing
        self.recorded = False

    def is_completed(self) -> bool:
        """Tell, without waiting, whether the stream has reached this point."""
        if not self.poll():
            for observer in self.device.observers:
                observer.host_polled(self)
            return False
        self.device.after_host_wait(self)
        return True

    def synchronize(self) -> None:
        """Block the host until the stream reaches this point."""
        for observer in self.device.observers:
            observer.host_waiting(self)
        if self.device.failure is None:  # After a failure, a GPU's work may never end.
            self.block()
        self.device.after_host_wait(self)

    def settle(self) -> None:
        """Like :meth:`synchronize`, for cleaning up: it leaves any error to a later wait."""
        for observer in self.device.observers:
            observer.host_waiting(self)
        self.block()
        self.device.report_finished(self)

    def seconds_since(self, earlier: Event) -> float:
        """Return the time between two completed events that were made with ``timing=True``."""
        for event in (_check_event(earlier, self.device), self):
            if not (event.timing and event.recorded and event.poll()):
                raise InvalidArgumentError(
                    "to measure time, make both events with timing=True, record them, "
                    "and synchronize them"
                )
        return self._seconds_since(earlier)

    @abstractmethod
    def poll(self) -> bool:
        """Like :meth:`is_completed`, for bookkeeping: it raises no error and tells no observer."""

    @abstractmethod
    def block(self) -> None:
        """Like :meth:`synchronize`, for bookkeeping: it raises no error and tells no observer."""

    @abstractmethod
    def _seconds_since(self, earlier: Any) -> float: ...


class Stream(ABC):
    """A queue of work on one device. Make one with ``device.new_stream(name)``."""

    #: The ``CUstream`` as an integer, for libraries that take one. 0 on the CPU.
    handle = 0

    def __init__(self, device: DeviceContext, name: str) -> None:
        self.device = device
        self.name = name
        self._observers = device.observers  # The same list, one lookup nearer to every call.
        self._bit = 1 << next(_stream_numbers) % 60
        #: The bytes that work has taken hold of since the last mark: see :meth:`_throttle`.
        self.unmarked_bytes = 0
        self._marks: list[tuple[Event, int]] = []
        self._mark_bytes = device.max_queued_bytes // 16

    def enqueue(
        self,
        name: str,
        work: Callable[[], object],
        reads: Sequence[Tensor] = (),
        writes: Sequence[Tensor] = (),
    ) -> None:
        """Add ``work`` to the stream, and keep its tensors alive until it is done.

        On the CPU the stream's thread calls ``work`` when its turn comes. On a GPU it is called at
        once, and must hand its kernels or copies to :attr:`handle`.
        """
        device = self.device
        if device.failure is not None or device.closed:
            device.check_usable()
        if self.unmarked_bytes > self._mark_bytes:
            self._throttle()
        if self._observers:  # Asking is cheaper than a loop over none.
            for observer in self._observers:
                work = observer.enqueuing(self, name, work, reads, writes)
        for tensor in writes:
            if tensor.storage.write_log is not None:
                tensor.log_write(name)
        self._submit(work, (*reads, *writes))

    def enqueue_marked(
        self,
        name: str,
        work: Callable[[], object],
        reads: Sequence[Tensor] = (),
        writes: Sequence[Tensor] = (),
    ) -> Event:
        """Do :meth:`enqueue`, then :meth:`record`. The event must not be recorded again."""
        self.enqueue(name, work, reads, writes)
        return self.record()

    def record(self, event: Event | None = None) -> Event:
        """Record ``event``, or a new one, after all work so far, and return it."""
        event = self.device.new_event() if event is None else _check_event(event, self.device)
        self._record(event)
        if self._observers:
            for observer in self._observers:
                observer.recorded(self, event)
        return event

    def stamp(self) -> Event:
        """Record a new event with timing, for bookkeeping: it tells no observer."""
        event = self.device.new_event(timing=True)
        self._record(event)
        return event

    def wait(self, event: Event) -> None:
        """Make later work on this stream follow ``event``. The host does not block."""
        self._wait(_check_event(event, self.device))
        if self._observers:
            for observer in self._observers:
                observer.stream_waited(self, event)

    def synchronize(self) -> None:
        """Block the host until all that was enqueued is done."""
        for observer in self._observers:
            observer.host_waiting(self)
        if self.device.failure is None:  # After a failure, a GPU's work may never end.
            self._drain()
        self.device.after_host_wait(self)

    def is_idle(self) -> bool:
        """Tell whether all the work is done, for bookkeeping: it tells no observer."""
        return True

    def is_capturing(self) -> bool:
        """Tell whether work is being captured into a CUDA graph instead of being run."""
        return False

    def __repr__(self) -> str:
        return f"Stream({self.name!r}, {self.device.name})"

    def _throttle(self) -> None:
        """Apply back-pressure: block the host while the queued work holds too much memory.

        An event marks each sixteenth of the limit. A few marks may always be pending, so that
        work on large tensors is asynchronous too.

        The stream may be waiting for a peer that needs a call which this host has yet to make. So
        after a stall the limit doubles, and the host goes on. That is unlikely to help while the
        calc stream is stuck too, since a group's later calls wait for that one.
        """
        if self.is_capturing():
            return
        self._record(mark := self.device.new_event())
        marks = self._marks = [*self._marks, (mark, self.unmarked_bytes)]
        self.unmarked_bytes, moved = 0, monotonic()
        while True:
            while marks and marks[0][0].poll():
                marks = self._marks = marks[1:]
                moved = monotonic()
            queued = sum(nbytes for _, nbytes in marks)
            if len(marks) <= _MIN_MARKS or queued <= 16 * self._mark_bytes:
                break
            self.device.check_usable()
            stalled, (brief, long) = monotonic() - moved, STALL_SECONDS
            if stalled >= long or (stalled >= brief and self.device.calc_stream.is_idle()):
                self._mark_bytes = 2 * queued // 16
                break
            sleep(min(0.05, 0.0005 + stalled / 8))
        self.release_finished()

    @abstractmethod
    def release_finished(self) -> None:
        """Release the tensors of work that is done."""

    @abstractmethod
    def close(self) -> None:
        """Let the work finish, unless the device has failed, and release what it held."""

    @abstractmethod
    def _submit(self, work: Callable[[], object], tensors: Sequence[Tensor]) -> object: ...

    @abstractmethod
    def _record(self, event: Any) -> None: ...

    @abstractmethod
    def _wait(self, event: Any) -> None: ...

    @abstractmethod
    def _drain(self) -> None: ...


def check_stream(stream: object, device: DeviceContext) -> Stream:
    """Return ``stream`` if it is one of ``device``."""
    if not isinstance(stream, Stream) or stream.device is not device:
        raise InvalidArgumentError(
            f"stream must be this device context's calc_stream or come from its new_stream, "
            f"but is {stream!r}"
        )
    return stream


def _check_event(event: Any, device: DeviceContext) -> Event:
    # No isinstance: on an abstract class it costs more than the rest of a wait.
    try:
        if event.recorded is not None and event.device.kind == device.kind:
            return event  # type: ignore[no-any-return]
    except AttributeError:
        pass
    raise InvalidArgumentError(
        f"this needs an event of a {device.kind} device, not {event!r}; "
        f"stream.record() marks a stream's work with one"
    )


class Observer:
    """Hooks for a debugging tool. Add an instance to ``device.observers``.

    Each runs on the caller's thread. With no observer, they cost nothing.
    """

    def enqueuing(
        self,
        stream: Stream,
        name: str,
        work: Callable[[], object],
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
    ) -> Callable[[], object]:
        """``work`` is about to be enqueued. Return it, or a wrapper to enqueue in its place."""
        return work

    def recorded(self, stream: Stream, event: Event) -> None:
        """``event`` has been recorded on ``stream``."""

    def stream_waited(self, stream: Stream, event: Event) -> None:
        """Later work on ``stream`` follows ``event``."""

    def host_waiting(self, target: Stream | Event) -> None:
        """The host is about to block until a stream drains, or an event completes."""

    def host_polled(self, event: Event) -> None:
        """The host has queried ``event``, which is not complete."""

    def host_waited(self, finished: Stream | Event) -> None:
        """The host has seen a stream drain, or an event complete."""

    def host_read(self, tensor: Tensor) -> None:
        """The host is about to read ``tensor``."""

    def allocated(self, tensor: Tensor) -> None:
        """``tensor`` is new memory, usable in the order of ``tensor.storage.home``."""

    def wrapped(self, tensor: Tensor, source: object) -> None:
        """``tensor`` views the memory of ``source``, another library's array."""


class DeviceContext(ABC):
    """Memory and streams on one device. Each rank has its own, as ``group.device``."""

    #: ``"cpu"`` or ``"cuda"``.
    kind: str
    #: The stream on which operators run.
    calc_stream: Stream
    #: Where kernels report bad data: see :mod:`refimpl.device.faults`.
    fault_words: Array
    #: How much memory a stream's queued work may hold before the host has to wait.
    max_queued_bytes = 128 << 20

    def __init__(self, index: int) -> None:
        self.index = index
        self.name = f"cuda:{index}" if self.kind == "cuda" else self.kind
        self.observers: list[Observer] = []
        #: Set by :meth:`fail`. From then on no result on this device can be trusted.
        self.failure: BaseException | None = None
        self.closed = False
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()

    @cached_property
    def fault_address(self) -> int:
        """The address of :attr:`fault_words`, for kernels."""
        return self.fault_words.ctypes.data

    def make_current(self) -> None:  # noqa: B027
        """Make this the calling thread's CUDA context. On the CPU it does nothing."""

    def attach_monitor(self) -> None:  # noqa: B027
        """Let the calling thread poll events, even while another captures a CUDA graph."""

    # Memory

    def empty(
        self, shape: int | Sequence[int], dtype: DTypeLike, stream: Stream | None = None
    ) -> Tensor:
        """Allocate a contiguous tensor, in the order of ``stream`` (default: the calc stream).

        The memory may be some that ``stream`` is still working on. So another stream must wait
        for ``stream`` before it uses the tensor.
        """
        try:
            shape, dtype, nbytes = check_allocation(dtype, *shape)  # type: ignore[misc, arg-type]
        except TypeError:  # A single length, or an argument that cannot be a key of the cache.
            shape, dtype, nbytes = check_allocation(as_dtype(dtype), *as_shape(shape))
        home = self.calc_stream if stream is None else check_stream(stream, self)
        storage, address = self._allocate(nbytes, home)
        tensor = Tensor(self, storage, address, dtype, shape)
        for observer in self.observers:
            observer.allocated(tensor)
        return tensor

    def array(self, host_data: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """Copy host data into a new contiguous tensor. The caller may then change the original."""
        self.check_usable()
        if isinstance(host_data, Tensor):
            raise InvalidArgumentError("this is a Tensor already; use device.copy(dst, src)")
        host = interop.as_host_array(host_data, dtype)
        tensor = self.empty(host.shape, host.dtype)
        self._fill(tensor, host)
        return tensor

    def wrap(self, obj: Any) -> Tensor:
        """View another library's array on this device, by DLPack and without a copy.

        Calls return before they have run, and the array's library knows nothing of the streams.
        So write ``with device.wrap(array) as x:``, and leave ``array`` alone inside the block. Its
        end waits for every stream, and ``array`` is then safe to read or change. Neither
        ``sync_op=True`` nor ``task.wait()`` makes it so: they order streams, and not the host.

        The tensor is read-only if the array is, or if it is immutable, like JAX's.
        """
        if isinstance(obj, Tensor) and obj.device is self:
            return obj
        interop.check_place(obj, self.kind, self.index)
        if isinstance(obj, np.ndarray):
            memory = interop.from_numpy(obj)
        else:
            # Given our stream, the producer makes it wait for the work that fills the array. For
            # that it needs a CUDA context, and PyTorch insists on the array's own.
            self.make_current()
            memory = interop.from_dlpack(obj, self._dlpack_stream())
        nbytes = math.prod(memory.shape) * memory.dtype.itemsize
        storage = Storage(memory.owner, None, memory.writable, nbytes)
        tensor = Tensor(self, storage, memory.address, memory.dtype, memory.shape, memory.strides)
        for observer in self.observers:
            observer.wrapped(tensor, obj)
        return tensor

    def export(self, storage: Storage) -> object:
        """Return what another library must hold for as long as it uses ``storage``."""
        return storage

    def copy(self, dst: Tensor, src: Tensor | ArrayLike, stream: Stream | None = None) -> None:
        """Enqueue a copy of a tensor, or of host data, on ``stream`` (default: the calc stream).

        Shapes and types must match. A GPU's copy engine moves evenly spaced runs of bytes; it
        refuses layouts that take over 4096 such moves, which :func:`refimpl.ops.contiguous` takes.
        """
        stream = self.calc_stream if stream is None else check_stream(stream, self)
        check_writable("dst", check_tensor("dst", dst, self))
        source = src if isinstance(src, Tensor) else interop.as_host_array(src, None)
        if (source.shape, source.dtype) != (dst.shape, dst.dtype):
            raise InvalidArgumentError(
                f"cannot copy {source.dtype.name}{list(source.shape)} into {dst}: "
                f"the shapes and types must match"
            )
        if not isinstance(source, Tensor):
            self._upload(dst, source, stream)
        elif not check_tensor("src", source, self).is_same_view(dst):
            if source.overlaps(dst):
                raise InvalidArgumentError("dst and src overlap; copy through a third tensor")
            self._copy(dst, source, stream)

    def to_host(self, tensor: Tensor) -> Array:
        """Wait for the calc stream, then return a contiguous copy of ``tensor`` on the host."""
        check_tensor("tensor", tensor, self)
        self.calc_stream.synchronize()
        for observer in self.observers:
            observer.host_read(tensor)
        return self._download(tensor)

    # Streams

    def new_stream(self, name: str) -> Stream:
        """Make a stream. Its name shows in race reports and timelines."""
        self.check_usable()
        stream = self._new_stream(str(name))
        self._streams.add(stream)
        return stream

    @abstractmethod
    def new_event(self, timing: bool = False) -> Event:
        """Make an event. Only events made with ``timing`` can measure time."""

    @contextmanager
    def use_stream(self, stream: Stream) -> Iterator[None]:
        """Make ``stream`` the calc stream inside a ``with`` block. This adds no ordering."""
        previous, self.calc_stream = self.calc_stream, check_stream(stream, self)
        try:
            yield
        finally:
            self.calc_stream = previous

    def synchronize(self) -> None:
        """Block the host until every stream of this context has drained."""
        for stream in list(self._streams):
            stream.synchronize()

    # Errors and closing

    def fail(self, error: BaseException) -> None:
        """Make every later enqueue and host wait raise ``error``: the first is sticky."""
        if self.failure is None:
            self.failure = error

    def check_usable(self) -> None:
        """Raise if this context has failed or is closed."""
        if self.failure is not None:
            raise self.failure
        if self.closed:
            raise InvalidArgumentError(f"this {self.name} device context is closed")

    def after_host_wait(self, finished: Stream | Event) -> None:
        """End a host wait: raise any asynchronous error, so that no bad result passes as good."""
        if self.failure is not None:
            raise self.failure
        self.report_finished(finished)
        for stream in list(self._streams):
            stream.release_finished()
        faults.raise_reported(self.fault_words)

    def report_finished(self, finished: Stream | Event) -> None:
        """Tell the observers that the host has seen a stream drain, or an event complete."""
        if self.failure is None:
            for observer in self.observers:
                observer.host_waited(finished)

    def close(self) -> None:
        """Let the streams finish, and stop them. Tensors can still be read."""
        self.closed = True
        for stream in list(self._streams):
            stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if error is None:
                self.synchronize()
            elif not isinstance(error, Exception):
                self.fail(error)  # Ctrl-C must not wait for the work that is queued.
        finally:
            self.close()

    def __repr__(self) -> str:
        return f"DeviceContext({self.name})"

    # What each device supplies

    def _fill(self, new: Tensor, host: Array) -> None:
        self._upload(new, host, self.calc_stream)

    def _dlpack_stream(self) -> int | None:
        return None

    @abstractmethod
    def _new_stream(self, name: str) -> Stream: ...

    @abstractmethod
    def _allocate(self, nbytes: int, stream: Stream) -> tuple[Storage, int]: ...

    @abstractmethod
    def _copy(self, dst: Tensor, src: Tensor, stream: Stream) -> None: ...

    @abstractmethod
    def _upload(self, dst: Tensor, host: Array, stream: Stream) -> None: ...

    @abstractmethod
    def _download(self, tensor: Tensor) -> Array: ...
