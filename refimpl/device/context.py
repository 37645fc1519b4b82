"""A device context: one rank's memory and streams on one device.

Everything above this layer is written against this class, and so runs on a GPU and on the CPU.
"""

from __future__ import annotations

import math
import operator
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from refimpl.device import faults, interop
from refimpl.device.observer import Observer
from refimpl.device.stream import Event, Stream, check_stream
from refimpl.device.tensor import Storage, Tensor, check_tensor, check_writable
from refimpl.dtypes import Array, DType, as_dtype
from refimpl.errors import InvalidArgumentError


class DeviceContext(ABC):
    """Memory and streams on one device. Each rank has its own, as ``group.device``."""

    #: ``"cpu"`` or ``"cuda"``.
    kind: str
    #: The stream on which operators run.
    calc_stream: Stream
    #: Where kernels report bad data: see :mod:`refimpl.device.faults`.
    fault_words: Array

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
        """Direct the calling thread's CUDA calls at this device. On the CPU it does nothing."""

    # Memory

    def empty(
        self, shape: int | Sequence[int], dtype: DTypeLike, stream: Stream | None = None
    ) -> Tensor:
        """Allocate a contiguous tensor, in the order of ``stream`` (default: the calc stream).

        The memory may be some that ``stream`` is still working on. So another stream must wait
        for ``stream`` before it uses the tensor.
        """
        try:
            lengths, dtype, nbytes = _describe(dtype, *shape)  # type: ignore[misc, arg-type]
        except TypeError:  # A single length, or an argument that cannot be a key of the cache.
            lengths, dtype, nbytes = _describe(as_dtype(dtype), *_as_shape(shape))
        home = self.calc_stream if stream is None else check_stream(stream, self)
        storage, address = self._allocate(nbytes, home)
        tensor = Tensor(self, storage, address, dtype, lengths)
        for observer in self.observers:
            observer.allocated(tensor)
        return tensor

    def array(self, host_data: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """Copy host data into a new contiguous tensor. The caller may then change the original."""
        self.check_usable()
        host = _as_host_array(host_data, dtype)
        tensor = self.empty(host.shape, host.dtype)
        self._fill(tensor, host)
        return tensor

    def wrap(self, obj: Any) -> Tensor:
        """View another library's array on this device, by DLPack and without a copy."""
        if isinstance(obj, Tensor) and obj.device is self:
            return obj
        if not hasattr(obj, "__dlpack__"):
            raise InvalidArgumentError(
                f"cannot wrap a {type(obj).__name__}, which has no __dlpack__; "
                f"copy it with device.array(...)"
            )
        if tuple(obj.__dlpack_device__()) != (interop.DEVICE_TYPES[self.kind], self.index):
            raise InvalidArgumentError(
                f"cannot wrap this {type(obj).__name__}: its memory is not on {self.name}"
            )
        if isinstance(obj, np.ndarray):
            memory = interop.from_numpy(obj)
        else:
            try:
                # Given our stream, the producer makes it wait for the work that fills the array.
                capsule = obj.__dlpack__(stream=self._dlpack_stream())
            except BufferError as error:
                raise InvalidArgumentError(f"cannot wrap this array: {error}") from None
            memory = interop.from_dlpack(capsule)
        storage = Storage(memory.owner, writable=memory.writable)
        tensor = Tensor(self, storage, memory.address, memory.dtype, memory.shape, memory.strides)
        for observer in self.observers:
            observer.wrapped(tensor, obj)
        return tensor

    def lend(self, storage: Storage) -> object:
        """Return what another library must hold for as long as it uses ``storage``."""
        return storage

    def copy(self, dst: Tensor, src: Tensor | ArrayLike, stream: Stream | None = None) -> None:
        """Enqueue a copy of a tensor, or of host data, on ``stream`` (default: the calc stream).

        Shapes and types must match. A GPU's copy engine moves evenly spaced runs of bytes; it
        refuses layouts that take over 4096 such moves, which :func:`refimpl.ops.contiguous` takes.
        """
        stream = self.calc_stream if stream is None else check_stream(stream, self)
        check_writable("dst", check_tensor("dst", dst, self))
        source = src if isinstance(src, Tensor) else _as_host_array(src, None)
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

    # Errors and the end

    def fail(self, error: BaseException) -> None:
        """Make every later enqueue and host wait raise ``error``. The first failure stands."""
        if self.failure is None:
            self.failure = error

    def check_usable(self) -> None:
        """Raise if this context has failed or is closed."""
        if self.failure is not None:
            raise self.failure
        if self.closed:
            raise InvalidArgumentError(f"this {self.name} device context is closed")

    def after_host_wait(self, finished: Stream | Event) -> None:
        """End a host wait: raise what went wrong meanwhile, so no bad result passes as good."""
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


# Typed, so that 2.0 is refused whether or not 2 has been seen.
@lru_cache(maxsize=1024, typed=True)
def _describe(dtype: DTypeLike, *shape: int) -> tuple[tuple[int, ...], DType, int]:
    """Check a request for memory. A step of training makes the same few, so this is cached."""
    lengths, element = _as_shape(shape), as_dtype(dtype)
    nbytes = math.prod(lengths) * element.itemsize
    if nbytes > sys.maxsize // 2:
        raise MemoryError(f"no device has room for {element.name}{list(lengths)}")
    return lengths, element, nbytes


def _as_shape(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if hasattr(shape, "__len__") else (shape,)))
        if min(lengths, default=0) >= 0:
            return lengths
    except TypeError:
        pass
    raise InvalidArgumentError(f"a shape is made of whole numbers from 0 up, not {shape!r}")


def _as_host_array(data: ArrayLike, dtype: DTypeLike | None) -> Array:
    if isinstance(data, Tensor):
        raise InvalidArgumentError("this is a Tensor already; use device.copy(dst, src)")
    try:
        host = np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"cannot read this as an array on the host: {error}") from None
    if host.dtype.kind in "cmMOSU":  # A cast would drop a part of each, or parse it.
        raise InvalidArgumentError(f"host data must be real numbers, not of type {host.dtype}")
    return host.astype(as_dtype(host.dtype if dtype is None else dtype), copy=False)
