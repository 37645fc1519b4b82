"""Fixtures that run one test body on every device and backend. GPU runs are marked ``gpu``."""

import functools
import gc
import socket

import pytest

import refimpl
from refimpl.launch.backends import why_unavailable
from tests.ranks import Ranks

_why_unavailable = functools.cache(why_unavailable)

BACKENDS = [
    "local",
    pytest.param("mpi", marks=pytest.mark.mpi),
    pytest.param("nccl", marks=pytest.mark.gpu),
]
# No extra installs FlagCX, so its absence is one skip in tests/flagcx and not one for every test.
if not why_unavailable("flagcx"):
    BACKENDS.append(pytest.param("flagcx", marks=pytest.mark.gpu))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Sort the tests for ``make test``. Processes are slow to start, and take turns on a GPU."""
    for item in items:
        if item.get_closest_marker("mpi") and "run" in item.fixturenames:
            nranks = item.callspec.params.get("nranks")
            if nranks == 4 or item.get_closest_marker("more_ranks"):
                item.add_marker("exhaustive")
        if item.get_closest_marker("gpu") and {"backend", "torch_ranks"} & {*item.fixturenames}:
            item.add_marker("gpu_ranks")
            if item.callspec.params.get("nranks", 2) != 2 or item.get_closest_marker("more_ranks"):
                item.add_marker("exhaustive")
        if item.get_closest_marker("gpu_ranks") and not _shares_ranks(item):
            item.add_marker("own_ranks")


def _shares_ranks(item):
    if "two_ranks" in item.fixturenames:
        return item.callspec.params["two_ranks"].startswith("refimpl")
    return "run" in item.fixturenames


def pytest_collection_finish():
    """Spare Python's collector the many objects of PyTorch, Numba and the tests themselves."""
    gc.freeze()
    gc.set_threshold(20_000)  # Numba makes so many more that the default of 700 slows it.


def pytest_runtest_setup(item):
    if item.get_closest_marker("mpi") and (reason := _why_unavailable("mpi")):
        pytest.skip(reason)
    if item.get_closest_marker("gpu") and (reason := _why_unavailable("nccl")):
        pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A device context that belongs to no group."""
    with refimpl.open_device(request.param) as context:
        yield context


@pytest.fixture
def free_port():
    """A port of the loopback interface on which a test may serve."""
    # While it is bound but not listening, the kernel gives it to nobody who asks for any port.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    """The name of each backend."""
    return request.param


@pytest.fixture(scope="module")
def run(backend, _ranks):
    """``run(fn, nranks, *args)``: each rank's ``fn(group, *args)``. See ``tests/ranks.py``."""
    return _ranks.setdefault(backend, Ranks(backend))


@pytest.fixture(autouse=True)
def _room_on_the_gpu(request, _ranks):
    """End the ranks that stay up, before a GPU test that starts its own."""
    if request.node.get_closest_marker("own_ranks"):
        for ranks in _ranks.values():
            ranks.close()


@pytest.fixture(scope="session")
def _ranks():
    # Not a parameter of this fixture: pytest would end the processes at each change of backend.
    by_backend = {}
    yield by_backend
    for ranks in by_backend.values():
        ranks.close()
