"""Fixtures that run one test body on every device and back end. GPU runs are marked ``gpu``."""

import functools

import pytest

import refimpl
from refimpl.launch.backends import why_unavailable
from tests.ranks import Ranks

_why_unavailable = functools.cache(why_unavailable)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_unavailable("nccl")):
        pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A device context that belongs to no group."""
    with refimpl.open_device(request.param) as context:
        yield context


@pytest.fixture(scope="session", params=["local", pytest.param("nccl", marks=pytest.mark.gpu)])
def run(request):
    """``run(fn, nranks, *args)``: each rank's ``fn(group, *args)``. See ``tests/ranks.py``."""
    ranks = Ranks(request.param)
    yield ranks
    ranks.close()
