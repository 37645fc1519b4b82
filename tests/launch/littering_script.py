"""A job whose rank 0 dies, as it might while MPI starts, with a file that no peer has mapped."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import refimpl


def litter(group, record, peers):
    """Write the file's name to ``record``. The peers either ``fail`` in a call, or are ``busy``."""
    group.barrier()
    if group.rank == 0:
        name = re.search(r"/dev/shm/mpich_shm_\w+_", Path("/proc/self/maps").read_text())[0] + "9"
        Path(record).write_text(name)
        Path(name).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if peers == "busy":
        time.sleep(1000)
    group.barrier()


if __name__ == "__main__":
    with refimpl.init("mpi") as group:
        litter(group, *sys.argv[1:])
