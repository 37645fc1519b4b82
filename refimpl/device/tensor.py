"""A tensor: an address on a device, with a shape, strides and an element type.

It does no arithmetic. Indexing, ``reshape`` and ``transpose`` give views of the same memory.
"""

from __future__ import annotations

import math
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from refimpl.device import interop
from refimpl.device.layout import Shape, collapse, dense_strides, extent, may_repeat
from refimpl.dtypes import Array, DType
from refimpl.errors import InvalidArgumentError

if TYPE_CHECKING:
    from refimpl.device.context import DeviceContext
    from refimpl.device.stream import Stream


class Storage:
    """Memory that tensors view. It is released when the last of them goes.

    ``home`` is the stream in whose order the memory is released, so work on that stream may
    outlive the tensors. It is ``None`` for memory that another library releases when it likes.
    """

    __slots__ = ("__weakref__", "home", "owner", "writable")

    def __init__(self, owner: object, home: Stream | None = None, writable: bool = True) -> None:
        self.owner = owner
        self.home = home
        self.writable = writable


class Tensor:
    """An array on a device. Make one with ``device.array``, ``device.wrap`` or ``device.empty``."""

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
        self.size: int = math.prod(shape)
        dense = dense_strides(shape)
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

    def reshape(self, *shape: int | Shape) -> Tensor:
        """View a contiguous tensor with another shape. One length may be -1."""
        if not self.is_contiguous:
            raise InvalidArgumentError(f"cannot reshape {self}: it is not contiguous")
        return self._view(0, self._like(lambda array: array.reshape(*shape)).shape, None)

    def transpose(self, *axes: int) -> Tensor:
        """View the axes in the given order, or reversed if none is given."""
        moved = self._like(lambda array: array.transpose(*axes))
        return self._view_like(moved)

    def __getitem__(
        self, index: int | slice | EllipsisType | tuple[int | slice | EllipsisType, ...]
    ) -> Tensor:
        """View a part, chosen by integers, slices and ``...`` as in NumPy."""
        parts = index if isinstance(index, tuple) else (index,)
        basic = int | np.integer | slice | EllipsisType
        if not all(isinstance(part, basic) and not isinstance(part, bool) for part in parts):
            raise InvalidArgumentError(f"index a tensor by integers, slices and ..., not {index!r}")
        # With an ellipsis NumPy always returns a view, and so never reads an element.
        parts = parts if ... in parts else (*parts, ...)
        return self._view_like(self._like(lambda array: array[parts]))

    def __iter__(self) -> NoReturn:
        raise TypeError("a Tensor is not iterable; index it, or call .numpy()")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        # NumPy would otherwise wrap the tensor as one object, and compare it unequal to all.
        raise TypeError("a Tensor is not a host array; call .numpy(), which waits for the stream")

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
        """Wait for all the device's streams, then lend the memory to another library."""
        place = self.__dlpack_device__()
        if options.get("copy") or tuple(options.get("dl_device") or place) != place:
            raise BufferError(f"a Tensor only lends its memory, on {self.device.name}; copy after")
        self.device.synchronize()
        loan = self.device.lend(self.storage)
        array = interop.array_at(self.address, self.dtype, self.shape, self.strides, loan)
        array.flags.writeable = self.storage.writable
        return interop.to_dlpack(array, place, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return interop.DEVICE_TYPES[self.device.kind], self.device.index

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError("a Tensor cannot leave its rank's process; send tensor.numpy()")

    def __repr__(self) -> str:
        strides = "" if self.is_contiguous else f", strides={self.strides}"
        return f"Tensor({self.dtype.name}{list(self.shape)}{strides}, {self.device.name})"

    def _like(self, change: Any) -> Array:
        """Let NumPy work out a view. It only does arithmetic on the address."""
        try:
            changed: Array = change(self.unsafe_view())
        except (IndexError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"cannot take that view of {self}: {error}") from None
        return changed

    def _view_like(self, array: Array) -> Tensor:
        offset = array.ctypes.data - self.address if array.size else 0
        return self._view(offset, array.shape, tuple(s // array.itemsize for s in array.strides))

    def _view(self, offset: int, shape: Shape, strides: Shape | None) -> Tensor:
        return Tensor(self.device, self.storage, self.address + offset, self.dtype, shape, strides)


def check_tensor(name: str, tensor: object, device: DeviceContext | None = None) -> Tensor:
    """Return the argument called ``name`` if it is a tensor, and on ``device`` if one is given."""
    if not isinstance(tensor, Tensor):
        raise InvalidArgumentError(
            f"{name} must be a refimpl Tensor, not {type(tensor).__name__}; "
            f"make one with device.array(...) or device.wrap(...)"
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
        raise InvalidArgumentError(f"{name} is read-only")
    if not tensor.is_contiguous and may_repeat(tensor.shape, tensor.strides):
        raise InvalidArgumentError(f"{name} overlaps itself, so it cannot be written: {tensor}")
