"""The process group: collectives, and their order against the calc stream.

=========== =================== ======= =================== =======================
``sync_op`` ``use_calc_stream`` Runs on Before              After
=========== =================== ======= =================== =======================
true        true                calc
true        false               comm    comm waits for calc calc waits for the task
false       false               comm    comm waits for calc nothing until ``wait``
=========== =================== ======= =================== =======================

None of these blocks the host.
"""

from collections.abc import Sequence

from refimpl.comm import calls
from refimpl.comm.calls import Call
from refimpl.comm.context import CommContext
from refimpl.comm.task import Task
from refimpl.comm.world import World
from refimpl.device import Tensor
from refimpl.errors import InvalidArgumentError


class ProcessGroup:
    """Ranks that communicate. :func:`refimpl.spawn` gives each rank the group of all of them."""

    def __init__(
        self,
        world: World,
        ring_id: int | str = 0,
        ranks: Sequence[int] | None = None,
        *,
        eager_connect: bool = False,
    ) -> None:
        self.world = world
        self.ring_id = ring_id
        self.members = world.members(str(ring_id), ranks)
        #: This rank's place in the group, and the number of ranks.
        self.rank, self.size = self.members.rank, self.members.size
        #: This rank's device context.
        self.device = world.device
        #: The name of the back end in use.
        self.backend = world.context_type.backend
        if eager_connect:
            self.context()

    def context(self) -> CommContext:
        """Return the group's comm context, connecting on first use."""
        return self.world.manager.create(self.members.key, self.members.ranks)

    def all_reduce(
        self,
        out: Tensor,
        x: Tensor,
        op: str = "sum",
        *,
        sync_op: bool = True,
        use_calc_stream: bool = False,
    ) -> Task:
        """Reduce ``x`` over the ranks, into ``out`` on each."""
        return self._submit(calls.all_reduce(self.members, out, x, op), sync_op, use_calc_stream)

    def all_gather(
        self, out: Tensor, x: Tensor, *, sync_op: bool = True, use_calc_stream: bool = False
    ) -> Task:
        """Join every rank's ``x`` along axis 0, in rank order."""
        return self._submit(calls.all_gather(self.members, out, x), sync_op, use_calc_stream)

    def barrier(self, *, sync_op: bool = True, use_calc_stream: bool = False) -> Task:
        """Block the host until every rank's earlier work is done."""
        return self._submit(calls.barrier(self.members), sync_op, use_calc_stream, blocks_host=True)

    def _submit(
        self, call: Call, sync_op: bool, use_calc_stream: bool, blocks_host: bool = False
    ) -> Task:
        if use_calc_stream and not sync_op:
            raise InvalidArgumentError("use_calc_stream=True needs sync_op=True")
        context = self.context()
        if not use_calc_stream:
            context.wait_for_calc()
        stream = self.device.calc_stream if use_calc_stream else context.stream
        task = Task(context.submit([call], stream), blocks_host)
        if sync_op and (blocks_host or not use_calc_stream):
            task.wait()
        return task
