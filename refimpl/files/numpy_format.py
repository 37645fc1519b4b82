"""NumPy's .npy, and .npz, which is a zip archive of .npy files."""

import functools
import io
import os
import shutil
import struct
import tempfile
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from typing import IO, NamedTuple

import numpy as np

from refimpl import dtypes
from refimpl.dtypes import Array, DType
from refimpl.errors import InvalidArgumentError
from refimpl.files.stored import Contents, Region, checked_bytes, cut_short

MAGIC = b"\x93NUMPY"
# NumPy refuses a longer header too, but only after it has read all that the header claims.
_HEADER_BYTES = 10_240
_BLOCK_BYTES = 1 << 20
#: No deflate stream unpacks to more than this many times its size.
_DEFLATE_RATIO = 1032


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType
    fortran_order: bool
    length: int


def npy_contents(file: IO[bytes]) -> Contents:
    """Describe a .npy file. Its one tensor has the empty key."""
    header = _read_header(file, os.fstat(file.fileno()).st_size)
    return {"": lambda: Region(*header[:3], lambda: (file, header.length))}


def npz_contents(file: IO[bytes], archive: zipfile.ZipFile, stack: ExitStack) -> Contents:
    """Describe a .npz file. ``stack`` closes what reading it opens."""
    contents: Contents = {}
    for member in archive.infolist():
        # macOS adds a twin of each file to the archives that it makes.
        if member.filename.endswith(".npy") and not member.filename.startswith("__MACOSX/"):
            key = member.filename.removesuffix(".npy")
            if key in contents:
                raise InvalidArgumentError(f"it holds two tensors named {key!r}; save it again")
            contents[key] = functools.partial(_open_member, file, archive, member, stack)
    return contents


def write_npz(path: str, tensors: Mapping[str, Array]) -> None:
    """Write what ``numpy.savez`` would, without its reserved keys."""
    with zipfile.ZipFile(path, "w") as archive:
        for key, array in tensors.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _open_member(
    file: IO[bytes], archive: zipfile.ZipFile, member: zipfile.ZipInfo, stack: ExitStack
) -> Region:
    packed = member.compress_type != zipfile.ZIP_STORED
    if member.flag_bits & 1 or (packed and member.compress_type != zipfile.ZIP_DEFLATED):
        raise InvalidArgumentError(
            "it is encrypted, or packed in a way that NumPy does not use; "
            "save it with numpy.savez or numpy.savez_compressed"
        )
    held = min(member.compress_size, os.fstat(file.fileno()).st_size)
    if member.file_size > held * (_DEFLATE_RATIO if packed else 1):
        raise cut_short(member.file_size, held)
    if not 0 <= member.header_offset < os.fstat(file.fileno()).st_size:
        raise zipfile.BadZipFile("a tensor starts outside the file")
    with archive.open(member) as stream:
        header = _read_header(stream, member.file_size)

    @functools.cache
    def locate() -> tuple[IO[bytes], int]:
        # Either way the member is read to its end once, which is when zipfile tests its checksum.
        with archive.open(member) as stream:
            if packed:
                return _unpack(stream, member.file_size, stack), header.length
            while stream.read(_BLOCK_BYTES):
                pass
        # The data follows a header of 30 bytes, which ends with the lengths of two more fields.
        lengths = struct.unpack("<2H", os.pread(file.fileno(), 4, member.header_offset + 26))
        return file, member.header_offset + 30 + sum(lengths) + header.length

    return Region(*header[:3], locate)


def _unpack(stream: IO[bytes], size: int, stack: ExitStack) -> IO[bytes]:
    """Unpack to a file with no name, where rows can be read in any order and in little memory."""
    folder = tempfile.gettempdir()
    if size > shutil.disk_usage(folder).free:
        raise InvalidArgumentError(
            f"it unpacks to {size:,} bytes, more than {folder} has room for; set TMPDIR"
        )
    spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, spool, _BLOCK_BYTES)
    spool.flush()
    if spool.tell() < size:
        raise cut_short(size, spool.tell())
    return spool


def _read_header(stream: IO[bytes], size: int) -> _Header:
    start = stream.read(_HEADER_BYTES)
    head = io.BytesIO(start)
    try:
        with warnings.catch_warnings(action="ignore"):
            major, _ = np.lib.format.read_magic(head)
            read = {
                1: np.lib.format.read_array_header_1_0,
                2: np.lib.format.read_array_header_2_0,
                3: np.lib.format.read_array_header_2_0,  # Version 3 differs only in field names.
            }[major]
            shape, fortran_order, dtype = read(head)
    except Exception:  # The header is Python source, and its parser can raise nearly anything.
        raise InvalidArgumentError(
            "its .npy header is cut short, damaged or of an unknown version; save or copy it again"
        ) from None
    length = head.tell()
    dtype = _element_type(dtype, big_endian=b"'>V2'" in start[:length])
    claimed = length + checked_bytes(shape, dtype)
    if claimed > size:
        raise cut_short(claimed, size)
    if claimed < size:
        raise InvalidArgumentError(
            f"{size - claimed:,} more bytes follow its tensor, so it is damaged or was saved to "
            f"more than once; save one array in a .npy, or several with numpy.savez"
        )
    return _Header(shape, dtype, fortran_order, length)


def _element_type(dtype: DType, big_endian: bool) -> DType:
    if dtype.hasobject:
        raise InvalidArgumentError(
            "it holds pickled Python objects, which refimpl never loads; "
            "save plain arrays, as in numpy.savez(file, logits=..., labels=...)"
        )
    # The format has no name for bfloat16, which NumPy saves as two bytes of no type.
    if dtype == np.dtype("V2"):
        return dtypes.bfloat16.newbyteorder(">" if big_endian else "<")
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        hint = " (a float8?)" if dtype == np.dtype("V1") else ""
        raise InvalidArgumentError(
            f"its type is {dtype}{hint}; save integers, or {dtypes.names(dtypes.FLOATS)}"
        )
    return dtype
