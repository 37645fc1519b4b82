"""MPICH's shared memory, whose files outlast a job that ends while MPI is starting.

Any process of the job may be the last one alive, so each cleans up: the ranks, and the parent that
may have killed them before they could. This module loads no MPI, since the parent must not.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from refimpl.comm import Store


@contextmanager
def named_job(store: Store) -> Iterator[str]:
    """Give the name that MPICH is to know the job by. The block's end removes the job's files."""
    store.post("job names", f"refimpl_{secrets.token_hex(8)}".encode())
    name = store.get("job names/1").decode()  # The first proposal holds.
    try:
        yield name
    finally:
        for path in Path("/dev/shm").glob(f"mpich_*_{_fnv1a(name):x}_*"):
            with suppress(OSError):
                path.unlink()


def _fnv1a(name: str) -> int:
    """Hash the job's name as MPICH does for the names of its files."""
    digest = 0x811C9DC5
    for byte in name.encode():
        digest = (digest ^ byte) * 0x01000193 % 2**32
    return digest
