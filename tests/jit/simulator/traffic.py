"""Access patterns whose cost NVIDIA's rules give. As a program, it launches each on a GPU."""

import numpy as np
from numba import cuda


@cuda.jit
def gather(out, x, stride, start):
    out[cuda.grid(1)] = x[start + stride * cuda.grid(1)]


@cuda.jit
def ragged_rows(out, x, rows, width):
    total = np.float32(0)
    for row in range(rows):
        column = cuda.threadIdx.x
        while column < width:
            total += x[row * 64 + column]
            column += 32
    out[cuda.threadIdx.x] = total


@cuda.jit(device=True)
def element(x, index):
    return x[index]


@cuda.jit
def lanes_take_turns(out, x, turns):
    total = np.float32(0)
    for turn in range(turns):
        if cuda.threadIdx.x % turns == turn:
            total += element(x, cuda.threadIdx.x)
    out[cuda.threadIdx.x] = total


@cuda.jit
def through_shared(out, x, stride, divisor):
    tile = cuda.shared.array(1056, x.dtype)
    for i in range(cuda.threadIdx.x, len(x), 32):
        tile[i] = x[i]
    cuda.syncthreads()
    out[cuda.threadIdx.x] = tile[cuda.threadIdx.x // divisor * stride]


# A kernel, its type, threads and numbers. Then its global loads' requests and sectors, or its
# shared loads' wavefronts and bank conflicts.
GLOBAL = {
    "coalesced": (gather, "f4", 32, (1, 0), (1, 4)),
    "two-warps-and-a-bit": (gather, "f4", 72, (1, 0), (3, 9)),
    "misaligned": (gather, "f4", 32, (1, 1), (1, 5)),
    "stride-2": (gather, "f4", 32, (2, 0), (1, 8)),
    "stride-32": (gather, "f4", 32, (32, 0), (1, 32)),
    "one-address": (gather, "f4", 32, (0, 0), (1, 1)),
    "backwards": (gather, "f4", 32, (-1, 31), (1, 4)),
    "2-bytes": (gather, "i2", 32, (1, 0), (1, 2)),
    "8-bytes": (gather, "f8", 32, (1, 0), (1, 8)),
    "ragged-rows": (ragged_rows, "f4", 32, (3, 36), (6, 15)),
    "divergent": (lanes_take_turns, "f4", 32, (2,), (2, 8)),
}
SHARED = {
    "no-conflict": (through_shared, "f4", 32, (1, 1), (1, 0)),
    "2-way": (through_shared, "f4", 32, (2, 1), (2, 1)),
    "odd-stride": (through_shared, "f4", 32, (3, 1), (1, 0)),
    "a-column": (through_shared, "f4", 32, (32, 1), (32, 31)),
    "a-padded-column": (through_shared, "f4", 32, (33, 1), (1, 0)),
    "broadcast": (through_shared, "f4", 32, (0, 1), (1, 0)),
    "two-broadcasts-in-a-bank": (through_shared, "f4", 32, (32, 16), (2, 1)),
    "halves-of-a-word": (through_shared, "i2", 32, (1, 1), (1, 0)),
    "doubles": (through_shared, "f8", 32, (1, 1), (2, 0)),
    "doubles-2-way": (through_shared, "f8", 32, (2, 1), (4, 2)),
    "doubles-in-pairs": (through_shared, "f8", 32, (1, 2), (1, 0)),
}


def launch_of(name):
    """Return a pattern's kernel, threads and arguments."""
    kernel, dtype, threads, numbers, _ = (GLOBAL | SHARED)[name]
    return kernel, threads, (np.zeros(threads, dtype), np.ones(1056, dtype), *numbers)


if __name__ == "__main__":
    import refimpl.jit.compiler  # noqa: F401 (it makes numba-cuda work with any NumPy)

    for name in GLOBAL | SHARED:
        kernel, threads, arguments = launch_of(name)
        kernel[1, threads](*arguments)
