"""A task: the handle on one call of a process group."""

from refimpl.device import Event


class Task:
    """Stands for a call that may still be running."""

    def __init__(self, done: Event, blocks_host: bool = False) -> None:
        self._done = done
        self._blocks_host = blocks_host

    def wait(self) -> None:
        """Make the calc stream wait for the call. The host goes on, unless this is a barrier."""
        self._done.device.calc_stream.wait(self._done)
        if self._blocks_host:
            self.synchronize()

    def synchronize(self) -> None:
        """Block the host until the call is done."""
        self._done.synchronize()

    def is_completed(self) -> bool:
        """Tell, without waiting, whether the call is done."""
        return self._done.is_completed()
