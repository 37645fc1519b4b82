"""The slowest producer there is: work that does not end until the host lets it.

With it a test of ordering needs no clock. Work that should wait is seen not to have finished, and
work that should overlap is seen to finish, while the gate is shut.
"""

import os
import threading
import time
from contextlib import contextmanager
from unittest import mock

import numpy as np

from refimpl import RaceError, dtypes
from refimpl.device import interop

# By default a GPU has 8 queues for all streams, and a gate would hold those that share its queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

#: Seconds to watch for what must not happen, and to wait for what must.
A_MOMENT, PATIENCE = 0.05, 30.0
#: The race checker refuses a missing wait before it can give wrong data.
WRONG = (AssertionError, RaceError)


@contextmanager
def shut(stream):
    """Hold ``stream`` until the ``with`` block ends. Fail if the host waited for it meanwhile.

    Run the block's calls once beforehand: loading a kernel or connecting may wait for the device.
    """
    with (_gpu_gate if stream.device.kind == "cuda" else _cpu_gate)() as (wait, release):
        stream.enqueue("gate", lambda: wait(stream))
        rescue = threading.Timer(2 * PATIENCE, release)
        rescue.start()
        try:
            yield
            assert not rescue.finished.is_set(), f"the host was blocked by {stream}"
        finally:
            rescue.cancel()
            release()


@contextmanager
def _cpu_gate():
    opened = threading.Event()
    yield lambda _: opened.wait(), opened.set


@contextmanager
def _gpu_gate():
    from refimpl.device.driver import check, cu

    # Freeing pinned memory would wait for the device, so these 4 bytes stay.
    address = int(check(cu.cuMemHostAlloc(4, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
    word = interop.array_at(address, dtypes.int32, (1,), (1,), None)
    word[0] = 0
    yield lambda on: check(cu.cuStreamWaitValue32(on.handle, address, 1, 0)), lambda: word.fill(1)


@contextmanager
def slow_producer(x):
    """Give a tensor that is all zeros during the block, and a copy of ``x`` after it."""
    late = x.device.array(np.zeros(x.shape, x.dtype))
    x.device.calc_stream.synchronize()
    with shut(x.device.calc_stream):
        x.device.copy(late, x)
        yield late


def completes(task_or_event, seconds=PATIENCE):
    """Tell whether it completes within ``seconds``."""
    deadline = time.monotonic() + seconds
    while not task_or_event.is_completed():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


@contextmanager
def planted(group, owner, name, fault):
    """Replace ``owner.name`` on all ranks for a block. Ranks that are threads share the one."""
    patch = mock.patch.object(owner, name, fault)
    is_mine = group.rank == 0 or group.backend != "local"
    group.barrier(use_calc_stream=True)
    if is_mine:
        patch.start()
    try:
        group.barrier(use_calc_stream=True)
        yield
        group.barrier(use_calc_stream=True)
    finally:
        if is_mine:
            patch.stop()
