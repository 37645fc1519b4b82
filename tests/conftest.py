"""Fixtures that run one test body on every device and back end. GPU runs are marked ``gpu``."""

import functools

import pytest

import refimpl
from refimpl.launch.backends import why_unavailable
from tests.ranks import Ranks

_why_unavailable = functools.cache(why_unavailable)

BACKENDS = ["local", "mpi", pytest.param("nccl", marks=pytest.mark.gpu)]
# No extra installs FlagCX, so its absence is one skip in tests/flagcx and not one for every test.
if not why_unavailable("flagcx"):
    BACKENDS.append(pytest.param("flagcx", marks=pytest.mark.gpu))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_unavailable("nccl")):
        pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A device context that belongs to no group."""
    with refimpl.open_device(request.param) as context:
        yield context


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    """The name of each back end."""
    if reason := _why_unavailable(request.param):
        pytest.skip(reason)
    return request.param


@pytest.fixture(scope="module")
def run(backend, _ranks):
    """``run(fn, nranks, *args)``: each rank's ``fn(group, *args)``. See ``tests/ranks.py``."""
    return _ranks.setdefault(backend, Ranks(backend))


@pytest.fixture(scope="session")
def _ranks():
    # Not a parameter of this fixture: pytest would end the processes at each change of back end.
    by_backend = {}
    yield by_backend
    for ranks in by_backend.values():
        ranks.close()
