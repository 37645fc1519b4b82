"""The facts about a GPU, apart from the driver that reports them."""

from typing import NamedTuple


class Gpu(NamedTuple):
    """What kernels and reports need to know about a GPU."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    #: The most shared memory that one block can ask for, in bytes.
    shared_bytes: int
    memory_bytes: int
