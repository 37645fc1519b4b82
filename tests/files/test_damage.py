"""A damaged file is refused in one line. It never crashes the reader, or makes it allocate."""

import io
import json
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from refimpl import InvalidArgumentError, files

ARRAY = np.arange(12, dtype=np.float32).reshape(3, 4)
FORMATS = ["npy", "npz", "npz-compressed", "safetensors"]


def saved(kind):
    if kind == "safetensors":
        return safetensors.numpy.save({"x": ARRAY})
    buffer = io.BytesIO()
    {"npy": np.save, "npz": np.savez, "npz-compressed": np.savez_compressed}[kind](buffer, ARRAY)
    return buffer.getvalue()


@pytest.fixture
def attempt(tmp_path):
    """Return the tensor in these bytes, or the message that refuses them."""

    def attempt(content):
        path = tmp_path / "damaged"
        path.write_bytes(content)
        try:
            with files.open_tensor(path) as tensor:
                return tensor.read()
        except InvalidArgumentError as error:
            message = str(error)
        assert message.startswith(str(path))
        assert message.isprintable()
        return message

    return attempt


@pytest.mark.parametrize("kind", FORMATS)
def test_every_truncation(attempt, kind):
    content = saved(kind)
    for length in range(len(content)):
        assert "cut short" in attempt(content[:length])


@pytest.mark.parametrize("kind", FORMATS)
def test_every_byte_changed(attempt, kind):
    content, refused = saved(kind), 0
    for at in range(len(content)):
        for flip in (0x01, 0x10, 0x80, 0xFF):
            result = attempt(content[:at] + bytes([content[at] ^ flip]) + content[at + 1 :])
            if isinstance(result, str):
                refused += 1
            elif kind.startswith("npz"):  # The one format with a checksum.
                np.testing.assert_array_equal(result, ARRAY)
    assert refused > len(content)


def npy_claiming(shape):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + bytes(48)


def npz_claiming(shape, method=zipfile.ZIP_STORED, size=None):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        archive.writestr("x.npy", npy_claiming(shape))
        if size:
            archive.infolist()[0].file_size += size - 48
    return buffer.getvalue()


def safetensors_claiming(header):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + bytes(48)


def entry(shape, offsets, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


LIES = {
    "npy-huge": npy_claiming((2**20, 2**10)),
    "npy-negative": npy_claiming((-3, -4)),
    "npy-overflow": npy_claiming((2**64, 2**64, 0)),
    "npy-axes": npy_claiming((12,) + (1,) * 70),
    "npy-code": npy_claiming("__import__('os').abort()"),
    "npy-nested": npy_claiming("(" * 4000 + ")" * 4000),
    "npy-header-length": b"\x93NUMPY\2\0\xff\xff\xff\xff{}",
    "npy-version": b"\x93NUMPY\x09\0" + npy_claiming((12,))[8:],
    "npz-huge": npz_claiming((2**20, 2**10)),
    "npz-directory": npz_claiming((2**20, 2**10), size=2**32),
    "npz-compressed-directory": npz_claiming((2**20, 2**10), zipfile.ZIP_DEFLATED, 2**32),
    "npz-compressed-short": npz_claiming((1000,), zipfile.ZIP_DEFLATED, 4000),
    "st-huge": safetensors_claiming({"x": entry([2**30], [0, 2**32])}),
    "st-shape": safetensors_claiming({"x": entry([2**30], [0, 48])}),
    "st-negative": safetensors_claiming({"x": entry([-3, -4], [0, 48])}),
    "st-fraction": safetensors_claiming({"x": entry([1.5, 8], [0, 48])}),
    "st-offsets": safetensors_claiming({"x": entry([12], [0.0, 48.0])}),
    "st-overlap": safetensors_claiming({"x": entry([12], [0, 48]), "y": entry([1], [0, 4])}),
    "st-float8": safetensors_claiming({"x": entry([48], [0, 48], "F8_E4M3")}),
    "st-entry": safetensors_claiming({"x": [1]}),
    "st-repeated": safetensors_claiming('{"x": 1, "x": ' + json.dumps(entry([12], [0, 48])) + "}"),
    "st-nested": safetensors_claiming('{"x":' + "[" * 100_000),
    "st-header-length": (2**40).to_bytes(8, "little") + b"{}",
}


@pytest.mark.parametrize("lie", LIES)
def test_a_lying_header_is_refused_before_allocating(attempt, lie):
    tracemalloc.start()
    try:
        result = attempt(LIES[lie])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert isinstance(result, str)
    assert peak < 4 << 20


def test_the_lies_start_from_sound_files(attempt):
    sound = safetensors_claiming({"x": entry([12], [0, 48])})
    for content in (npy_claiming((12,)), npz_claiming((12,)), sound):
        assert attempt(content).tolist() == [0] * 12


def test_a_file_that_shrinks_after_it_was_opened(tmp_path):
    np.save(tmp_path / "x.npy", ARRAY)
    with files.open_tensor(tmp_path / "x.npy") as tensor:
        (tmp_path / "x.npy").write_bytes(b"")
        with pytest.raises(InvalidArgumentError, match="became shorter"):
            tensor.read()
