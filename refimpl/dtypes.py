"""The element types of a tensor. They are NumPy's, with bfloat16 from ``ml_dtypes``."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from refimpl.errors import InvalidArgumentError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
int8: DType = np.dtype(np.int8)
uint8: DType = np.dtype(np.uint8)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
bool_: DType = np.dtype(np.bool_)

FLOATS = (float16, bfloat16, float32, float64)
LABELS = (int32, int64)
ALL = (*FLOATS, int8, uint8, int32, int64, bool_)

_SUPPORTED = {dtype: dtype for dtype in ALL}


def as_dtype(dtype: DTypeLike) -> DType:
    """Return the supported type that ``dtype`` names, in this machine's byte order."""
    try:
        found = np.dtype(dtype)
        return _SUPPORTED[found if found.isnative else found.newbyteorder()]
    except (TypeError, KeyError):
        raise InvalidArgumentError(f"type {dtype} is not supported; use {names(ALL)}") from None


def compute_dtype(dtype: DType) -> DType:
    """Return the type in which arithmetic on floats of ``dtype`` is done."""
    return float64 if dtype == float64 else float32


def names(dtypes: tuple[DType, ...]) -> str:
    """List types for an error message: ``int32 or int64``."""
    *others, last = (dtype.name for dtype in dtypes)
    return f"{', '.join(others)} or {last}" if others else last
