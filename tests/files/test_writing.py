"""What is written reads back in other libraries, and a failure loses nothing."""

import errno
import os

import numpy as np
import pytest
import safetensors.numpy

from refimpl import InvalidArgumentError, dtypes, files

both_formats = pytest.mark.parametrize("suffix", [".npz", ".safetensors"])


@both_formats
def test_round_trip(tmp_path, suffix):
    base = np.arange(24).reshape(4, 6)
    tensors = {
        "grad": base.astype(dtypes.bfloat16),
        "file": base.astype(np.float32).T,
        "strided": base[::2, ::-3],
        "swapped": base.astype(">f8"),
        "scalar": np.asarray(2.5),
        "empty": np.zeros((0, 3), np.float16),
    }
    path = tmp_path / f"out{suffix}"
    files.write_tensors(path, tensors)
    ours, _ = files.read_tensors(path)
    theirs = dict(np.load(path)) if suffix == ".npz" else safetensors.numpy.load_file(path)
    theirs["grad"] = theirs["grad"].view(dtypes.bfloat16)
    for key, want in tensors.items():
        assert (ours[key].dtype.name, ours[key].shape) == (want.dtype.name, want.shape)
        assert ours[key].tolist() == theirs[key].tolist() == want.tolist()
    assert os.listdir(tmp_path) == [path.name]


def test_metadata(tmp_path):
    files.write_tensors(tmp_path / "x.safetensors", {"x": np.ones(1)}, {"version": "1"})
    assert files.read_tensors(tmp_path / "x.safetensors")[1] == {"version": "1"}
    with pytest.raises(InvalidArgumentError, match="cannot hold metadata"):
        files.write_tensors(tmp_path / "x.npz", {"x": np.ones(1)}, {"version": "1"})


@both_formats
def test_a_full_disk_keeps_the_old_file(tmp_path, suffix, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / f"out{suffix}"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InvalidArgumentError, match=f"out{suffix}: No space left"):
        files.write_tensors(path, {"x": np.ones(1)})
    assert path.read_bytes() == b"old"
    assert os.listdir(tmp_path) == [path.name]


@both_formats
def test_links_and_permissions_survive(tmp_path, suffix):
    plain, real, link = tmp_path / "plain", tmp_path / f"real{suffix}", tmp_path / f"link{suffix}"
    plain.touch()
    files.write_tensors(real, {"x": np.zeros(1)})
    assert real.stat().st_mode == plain.stat().st_mode
    real.chmod(0o640)
    link.symlink_to(real)
    files.write_tensors(link, {"x": np.ones(1)})
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o640
    assert files.read_tensors(real)[0]["x"] == 1


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("out.npy", "must end in .npz or .safetensors"),
        ("missing/out.npz", "there is no folder"),
        ("folder.npz", "not a plain file"),
        ("in.npz", "is an input"),
        ("folder.npz/../in.npz", "is an input"),
        ("soft.npz", "is an input"),
        ("hard.npz", "is an input"),
    ],
)
def test_bad_outputs(tmp_path, name, problem):
    source = tmp_path / "in.npz"
    source.touch()
    (tmp_path / "folder.npz").mkdir()
    (tmp_path / "soft.npz").symlink_to(source)
    (tmp_path / "hard.npz").hardlink_to(source)
    with pytest.raises(InvalidArgumentError, match=problem):
        files.check_output(tmp_path / name, [source])
