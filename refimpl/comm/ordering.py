"""How a group's calls are ordered against the calc stream, alone or in a batch.

=========== =================== ======= =================== =======================
``sync_op`` ``use_calc_stream`` Runs on Before              After
=========== =================== ======= =================== =======================
true        true                calc
true        false               comm    comm waits for calc calc waits for the task
false       false               comm    comm waits for calc nothing until ``wait``
=========== =================== ======= =================== =======================

None of these blocks the host.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from refimpl.comm.batch import Batch
from refimpl.comm.calls import Call
from refimpl.comm.connections import Connections
from refimpl.comm.context import CommContext, Members
from refimpl.comm.task import Task
from refimpl.errors import InvalidArgumentError

_UNBALANCED = "inside coalesce(), each group_start() needs one group_end()"


def enqueue(
    context: CommContext,
    calls: Sequence[Call],
    tasks: Sequence[Task],
    sync_op: bool,
    use_calc_stream: bool,
) -> None:
    """Enqueue calls as one, with the waits that the table above gives them."""
    # 1. The comm stream must not read an input that the calc stream has yet to write.
    stream = calc = context.device.calc_stream
    if not use_calc_stream:
        context.wait_for_calc()
        stream = context.stream

    # 2. Enqueue. The stream holds the tensors until the work is done.
    for call in calls:
        for copy, original in call.snapshots:
            context.device.copy(copy, original, stream)
    done = context.submit(calls, stream)
    for task in tasks:
        task.enqueued(context.members.key, context.sequence, done)

    # 3. The calc stream must not read an output that the comm stream has yet to write.
    if sync_op and not use_calc_stream:
        calc.wait(done)


class Ordering(Connections):
    """The part of a process group that enqueues its calls, at once or when their batch ends."""

    _batch: Batch | None = None

    @property
    def in_batch(self) -> bool:
        """Whether calls are being collected instead of enqueued."""
        return self._batch is not None

    def group_start(self) -> None:
        """Collect this group's calls until :meth:`group_end`. These pairs nest."""
        self.check_open()
        self._batch = self._batch or Batch()
        self._batch.depth += 1

    def group_end(self) -> None:
        """Match a :meth:`group_start`. The outermost enqueues the calls, to proceed together."""
        batch = self._batch
        if batch is None:
            raise InvalidArgumentError("group_end() has no group_start() to match")
        if batch.depth == batch.coalescing:
            raise InvalidArgumentError(_UNBALANCED)
        batch.depth -= 1
        if batch.depth:
            return
        self._batch = None
        try:
            batch.check(self.rank)
            if batch.calls:
                context = self.context()
                enqueue(context, batch.calls, batch.tasks, batch.sync_op, batch.use_calc_stream)
        except BaseException:
            batch.drop()
            raise

    @contextmanager
    def coalesce(self) -> Iterator[list[Task]]:
        """Make one batch of the calls in a ``with`` block, and give the list of their tasks.

        It does not nest. If the block raises, none of the batch is enqueued.
        """
        if self._batch is not None and self._batch.coalescing:
            raise InvalidArgumentError("coalesce() does not nest; use the outer block alone")
        self.group_start()
        batch = self._batch
        assert batch is not None
        batch.coalescing = batch.depth
        try:
            yield batch.tasks
            if batch.depth != batch.coalescing:
                raise InvalidArgumentError(_UNBALANCED)
        except BaseException:
            batch.drop()
            self._batch = None
            raise
        batch.coalescing = 0
        self.group_end()

    def _submit(
        self, call: Call, sync_op: bool, use_calc_stream: bool, pair: Members | None = None
    ) -> Task:
        self.check_open()
        if use_calc_stream and not sync_op:
            raise InvalidArgumentError(
                "use_calc_stream=True needs sync_op=True: later work on the calc stream follows "
                "the call in any case"
            )
        task = Task(self.world, call.signature.name)
        if self._batch is None:
            members = pair or self.members
            context = self.world.manager.create(members.key, members.ranks)
            enqueue(context, (call,), (task,), sync_op, use_calc_stream)
        else:
            self._batch.add(call, task, sync_op, use_calc_stream)
        return task
