"""A dump's tensors: arrays or files, whole or one for each rank, read a few rows at a time."""

import itertools
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

import numpy as np

from refimpl import dtypes, files
from refimpl.conformance.isolation.frameworks import download
from refimpl.dtypes import Array, DType
from refimpl.errors import InvalidArgumentError
from refimpl.files.stored import take_rows

#: ``FILE``, ``FILE:KEY``, an array or a tensor; or a list with one for each rank.
Dumped: TypeAlias = Any


class _InMemory:
    def __init__(self, array: Array) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def rows(self, start: int, stop: int) -> Array:
        return take_rows(self._array, start, stop)


def open_one(stack: ExitStack, given: Dumped, key: str) -> files.StoredTensor:
    """Open a file until ``stack`` closes, or look at an array as if it were one."""
    if isinstance(given, str | os.PathLike):
        return stack.enter_context(files.open_tensor(given, key, allow_torch=True))
    array = download(np.asarray(given) if isinstance(given, list | tuple) else given)
    if isinstance(array, str):
        raise InvalidArgumentError(f"{key} must be a tensor or a file's name, but is {array}")
    return files.StoredTensor(key, "", _InMemory(array))


def open_each(stack: ExitStack, given: Dumped, key: str) -> list[files.StoredTensor]:
    """Open each rank's tensor. In a name, ``{rank}`` counts from 0 for as long as files exist."""
    if given is None:
        return []
    is_list = isinstance(given, list | tuple) and not any(
        isinstance(v, list | float) for v in given
    )
    opened = []
    for one in given if is_list else [given]:
        name = os.fspath(one) if isinstance(one, str | os.PathLike) else ""
        for each in _expand(name) if "{rank}" in name else [one]:
            opened.append(open_one(stack, each, key))
    return opened


def _expand(pattern: str) -> list[str]:
    def exists(name: str) -> bool:
        ends = [len(name), *(at for at, letter in enumerate(name) if letter == ":")]
        return any(os.path.isfile(os.path.expanduser(name[:end])) for end in ends)

    path, _, key = pattern.rpartition(":")
    if "{rank}" not in path and exists(path):  # The ranks are keys of one file.
        raise InvalidArgumentError(f"{{rank}} must be in the file's name, not in the key {key!r}")
    names = (pattern.replace("{rank}", str(rank)) for rank in itertools.count())
    return list(itertools.takewhile(exists, names)) or [pattern.replace("{rank}", "0")]


class Joined:
    """Shards seen as the tensor that they make together."""

    def __init__(self, shards: Sequence[files.StoredTensor]) -> None:
        first = shards[0]
        for shard in shards:
            if shard.dtype not in dtypes.FLOATS:
                raise InvalidArgumentError(f"{shard.name}: it holds {shard.dtype}, not floats")
            if (shard.shape[:-1], shard.dtype) != (first.shape[:-1], first.dtype):
                raise InvalidArgumentError(
                    f"{shard.name}: {shard.dtype} {list(shard.shape)} cannot be joined along the "
                    f"last axis to {first.dtype} {list(first.shape)} of {first.name}"
                )
        self._shards = shards
        self.widths = tuple(shard.width for shard in shards)
        self.shape = (*first.shape[:-1], sum(self.widths))
        self.dtype: DType = first.dtype

    def rows(self, start: int, stop: int) -> Array:
        return np.concatenate([shard.read_rows(start, stop) for shard in self._shards], axis=1)

    def stored(self) -> files.StoredTensor:
        """Return it under the first shard's name."""
        more = f" and {len(self._shards) - 1} more" if len(self._shards) > 1 else ""
        return files.StoredTensor(self._shards[0].name + more, self._shards[0].path, self)
