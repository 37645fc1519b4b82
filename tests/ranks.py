"""Running a test's function on several ranks.

Starting processes and connecting them takes seconds, so ranks that are processes stay up and
serve one test after another. A test in which a rank raises ends them, and the next starts anew.
"""

import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from socket import AF_UNIX, socket

import cloudpickle

import refimpl

TIMEOUT = 120


class Ranks:
    """``run(fn, nranks, *args)`` gives what ``refimpl.spawn`` would, on ``run.backend``."""

    def __init__(self, backend):
        self.backend = backend
        self._pools = {}

    def __call__(self, fn, nranks, *args):
        if self.backend == "local":
            return refimpl.spawn(fn, nranks, args=args, backend="local", timeout=TIMEOUT)
        pool = self._pools.pop(nranks, None) or _Pool(self.backend, nranks)
        results = pool.run(fn, args)
        self._pools[nranks] = pool
        return results

    def close(self):
        for pool in self._pools.values():
            pool.close()


def _serve(group, path):
    with Client(path) as tests:
        tests.send(group.rank)
        while request := tests.recv_bytes():
            fn, args = pickle.loads(request)
            result = fn(group, *args)
            group.device.synchronize()
            tests.send_bytes(cloudpickle.dumps(result))


class _Pool:
    def __init__(self, backend, nranks):
        self._thread = ThreadPoolExecutor(1)
        by_rank = {}
        with tempfile.TemporaryDirectory() as folder, socket(AF_UNIX) as listener:
            path = str(Path(folder, "ranks"))
            listener.bind(path)
            listener.listen(nranks)
            self._job = self._thread.submit(
                refimpl.spawn, _serve, nranks, args=(path,), backend=backend, timeout=TIMEOUT
            )
            while len(by_rank) < nranks:
                self._await([listener])
                connection = Connection(listener.accept()[0].detach())
                by_rank[connection.recv()] = connection
        self._ranks = [by_rank[rank] for rank in range(nranks)]

    def run(self, fn, args):
        request = cloudpickle.dumps((fn, args))
        for rank in self._ranks:
            rank.send_bytes(request)
        try:
            return [self._await([rank])[0].recv() for rank in self._ranks]
        except (EOFError, ConnectionError):
            pass
        self._job.result()  # Raises what the rank raised.
        raise AssertionError("a rank left without a result or an error")

    def close(self):
        for rank in self._ranks:
            rank.send_bytes(b"")
        self._job.result()
        self._thread.shutdown()

    def _await(self, sources):
        while not (ready := wait(sources, 0.1)):
            if self._job.done():
                self._job.result()
        return ready
