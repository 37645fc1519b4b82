"""The safetensors format: a length, a JSON header of that length, then the tensors' bytes.

The library writes it. It is read here, because a chunk of rows is no slice of any one axis.
"""

import functools
import json
import os
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import safetensors.numpy

from refimpl import dtypes
from refimpl.dtypes import Array, DType
from refimpl.errors import InvalidArgumentError
from refimpl.files.stored import Contents, Region, checked_bytes, cut_short

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_TYPES: dict[str, DType] = {
    "BF16": dtypes.bfloat16,
    "BOOL": dtypes.bool_,
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{k.upper()}{8 * size}": np.dtype(f"<{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
}


def safetensors_contents(file: IO[bytes]) -> tuple[Contents, dict[str, str]]:
    """Describe a .safetensors file, and return its metadata too."""
    size = os.fstat(file.fileno()).st_size
    data_start = 8 + int.from_bytes(file.read(8), "little")
    if data_start > size:
        raise cut_short(data_start, size)
    if data_start > _MAX_HEADER_BYTES:
        raise _damaged("is over 100 MB long")
    try:
        entries = json.loads(file.read(data_start - 8).decode(), object_pairs_hook=_no_repeats)
        metadata = dict(entries.pop("__metadata__", None) or {})
        spans = sorted((begin, end) for begin, end in (e["data_offsets"] for e in entries.values()))
    except (ValueError, TypeError, KeyError, RecursionError):
        raise _damaged("is not the JSON of a safetensors file") from None
    covered = 0
    for begin, end in spans:
        if type(begin) is not int or type(end) is not int or begin != covered or end < begin:
            raise _damaged("has tensors that overlap or leave a gap")
        covered = end
    if data_start + covered > size:
        raise cut_short(data_start + covered, size)
    if data_start + covered < size:
        raise _damaged(f"does not account for the last {size - data_start - covered:,} bytes")
    contents: Contents = {
        key: functools.partial(_open_entry, file, entry, data_start)
        for key, entry in entries.items()
    }
    return contents, metadata


def write_safetensors(
    path: str, tensors: Mapping[str, Array], metadata: Mapping[str, str] | None
) -> None:
    """Write arrays of any layout."""
    # The library copies an array's memory as it lies, whatever its strides say.
    plain = {
        key: np.asarray(array, array.dtype.newbyteorder("="), order="C")
        for key, array in tensors.items()
    }
    try:
        safetensors.numpy.save_file(plain, path, dict(metadata) if metadata else None)
    except safetensors.SafetensorError as error:
        raise InvalidArgumentError(f"it could not be written ({error})") from None


def _open_entry(file: IO[bytes], entry: dict[str, Any], data_start: int) -> Region:
    name, shape, (begin, end) = str(entry.get("dtype")), entry.get("shape"), entry["data_offsets"]
    if name not in _TYPES:
        raise InvalidArgumentError(
            f"its type is {name}; save integers, or {dtypes.names(dtypes.FLOATS)}"
        )
    if not isinstance(shape, list) or checked_bytes(tuple(shape), _TYPES[name]) != end - begin:
        raise _damaged(f"gives {end - begin:,} bytes to {name} of shape {shape}")
    return Region(tuple(shape), _TYPES[name], False, lambda: (file, data_start + begin))


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return found


def _damaged(problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"it is damaged: its header {problem}; save or copy it again")
