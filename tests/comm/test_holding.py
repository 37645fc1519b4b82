"""A call holds its tensors until it is done, then lets them go, and leaves nothing behind."""

import gc
import os
import sys
import weakref

import numpy as np
import pytest

from refimpl.spec import collectives as spec
from tests.comm.gate import shut
from tests.comm.values import apply, assert_results, blank, per_rank

#: The full run takes about 20 s on the CPU: REFIMPL_TEST_CALLS=100000.
CALLS = int(os.environ.get("REFIMPL_TEST_CALLS", 4000))
XS = per_rank(2, 64)


@pytest.mark.parametrize("batched", [False, True])
def test_an_input_that_the_caller_drops_is_held_until_the_call_is_done(run, batched):
    def body(group, x):
        out, device = blank(x), group.device
        group.all_reduce(out, x).synchronize()
        temporary = device.array(XS[group.rank])
        memory = weakref.ref(temporary.storage)
        with shut(group.context().stream):
            if batched:
                group.group_start()
            task = group.all_reduce(out, temporary, "max", sync_op=False)
            del temporary
            # This would take the input's memory, were it free.
            others = [device.array(np.zeros_like(XS[0])) for _ in range(4)]
            if batched:
                group.group_end()
            assert memory() is not None
        task.synchronize()
        assert memory() is None, "the task is still here, but has no more use for its input"
        return out, others

    results = run(apply, 2, body, XS)
    assert_results([out for out, _ in results], spec.all_reduce(XS, "max"), XS)


def test_memory_stays_flat_with_no_host_wait(run):
    def body(group):
        device = group.device

        def footprint_after(calls):
            for count in range(calls):
                x = device.empty(256, "uint8")
                group.all_reduce(x, x, sync_op=count % 2 == 0)
            # This lets the stream catch up. Unlike a host wait, it releases nothing itself.
            group.context().stream.record().block()
            gc.collect()
            return np.array([sys.getallocatedblocks(), getattr(device, "bytes_in_use", int)()])

        before = footprint_after(1024)
        footprint_after(CALLS)
        return footprint_after(1024) - before

    [(objects, gpu_bytes)] = run(body, 1)
    print(f"after {CALLS} calls: {objects:+} Python objects, {gpu_bytes:+} bytes on the GPU")
    # A leak would add an object or a tensor for every call.
    assert objects < 2000
    assert gpu_bytes < 256 * 256
