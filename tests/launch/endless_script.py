"""A job that communicates until something stops it, and checks every result that it gets."""

import itertools
import os
import sys

import numpy as np

import refimpl


def expect(values, right):
    assert (values == right).all(), "a failed call passed as good"


def communicate(group, on_running):
    """Use small and large messages, and collectives and pairs, so a failure may fall in any."""
    device, total = group.device, group.size * (group.size + 1) // 2
    for step in itertools.count():
        length = 1 if step % 2 else 1 << 18
        x = device.array(np.full(length, group.rank + 1, "int32"))
        out = device.array(np.zeros(length, "int32"))
        group.all_reduce(out, x)
        expect(out.numpy(), total)
        if group.rank < 2:
            group.recv(out, 0) if group.rank else group.send(x, 1)
            expect(out.numpy(), 1 if group.rank else total)
        if step == 1:
            on_running()


if __name__ == "__main__":
    with refimpl.init() as group:
        communicate(group, lambda: os.write(sys.stdout.fileno(), b"running\n"))
