"""What a child process of ``spawn`` runs."""

import pickle
import traceback
from multiprocessing.connection import Connection

import cloudpickle

from refimpl.comm import TCPStore
from refimpl.comm.world import World
from refimpl.launch.backends import open_gpu_rank
from refimpl.launch.rank import Job, run_rank


def main(descriptor: int) -> None:
    """Read a job from the pipe with this file descriptor, run it, and send back how it ended."""
    pipe = Connection(descriptor)
    rank, port, payload = pipe.recv()
    try:
        job: Job = pickle.loads(payload)
        store = TCPStore(port=port, timeout=job.timeout)
        world = World(rank, job.nranks, store, *open_gpu_rank(rank, job.nranks), job.timeout)
        pipe.send_bytes(cloudpickle.dumps((True, run_rank(job, world))))
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{''.join(traceback.format_tb(error.__traceback__))}")
        pipe.send_bytes(cloudpickle.dumps((False, error)))
    else:
        world.close()
