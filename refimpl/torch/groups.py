"""A ``torch.distributed`` group or a refimpl one: as operators use it, by name, and in a pickle."""

import copyreg
import functools
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from refimpl.comm import ProcessGroup
from refimpl.comm.calls import Call
from refimpl.comm.group import find_group
from refimpl.comm.primitives import Members
from refimpl.comm.world import current_world, in_world, open_worlds
from refimpl.device import DeviceContext
from refimpl.errors import InvalidArgumentError
from refimpl.kernels.cross_entropy.dispatch import ShardKernels
from refimpl.launch.init import JobGroup
from refimpl.ops.loss import AllGather, gather_call
from refimpl.ops.ring import resolve
from refimpl.torch import transport
from refimpl.torch.devices import as_torch

Group: TypeAlias = ProcessGroup | dist.ProcessGroup | None

_all_gather = transport.all_gather


def place_in(group: Group) -> tuple[int, int]:
    """Return this rank's place in ``group``, and the group's size."""
    if group is None:
        return 0, 1
    if isinstance(group, ProcessGroup):
        return group.rank, group.size
    if isinstance(group, dist.ProcessGroup):
        return group.rank(), group.size()
    if isinstance(group, AbsentGroup):
        raise InvalidArgumentError(
            f"this was saved with a group of the ranks {list(group.ranks)}, which is not open "
            f"here; open it before loading, or put one of this job's groups in its place"
        )
    raise InvalidArgumentError(
        f"group must be a torch.distributed or refimpl process group that this rank is in, "
        f"or None; not {group!r}"
    )


def world_size(group: Group) -> int:
    """Return the number of ranks in ``group``, without :func:`place_in`'s call for the rank."""
    return group.size() if isinstance(group, dist.ProcessGroup) else place_in(group)[1]


class TorchRing(ProcessGroup):
    """What the functions of ``ops`` take for a group, when their tensors are torch's.

    Its device is torch's allocator and current stream. It has no communicator, and hands each
    checked call to ``group``. So an operator is written once, for both libraries.
    """

    _closed, _batch = False, None

    def __init__(self, group: Group, device: DeviceContext, purpose: str = "") -> None:
        self.rank, self.size = place_in(group)
        self.device, self.members = device, _members(self.rank, self.size, device)
        self._group, self._purpose = group, purpose
        if isinstance(group, ProcessGroup):
            if resolve(group).device.name != device.name:
                raise InvalidArgumentError(
                    f"the tensors are on {device.name}, but this {group.backend} group is on "
                    f"{group.device.name}; move them with .to(group.device.name)"
                )
            if group.device.observers:
                device.observers[:] = [transport.Relay(group.device)]

    def enqueue(self, call: Call) -> None:
        """Make a call in the order of torch's current stream."""
        if isinstance(self._group, ProcessGroup):
            transport.run_on_rank(self._group, self._explained(call), self.device)
        else:
            self._by_torch(self._group, call, async_op=False)()

    def _submit(self, call: Call, sync_op: bool, use_calc_stream: bool, pair: Any = None) -> Any:
        if sync_op:
            self.enqueue(call)
            return _Started(call, lambda: None)
        if isinstance(self._group, ProcessGroup):
            wait = transport.start_on_rank(self._group, self._explained(call), self.device)
            return _Started(call, wait)
        return _Started(call, self._by_torch(self._group, call, async_op=True))

    def _explained(self, call: Call) -> Call:
        return call if call.purpose else call._replace(purpose=self._purpose)

    def _by_torch(self, group: Any, call: Call, async_op: bool) -> transport.Wait:
        primitives: Any = transport.TorchPrimitives(group, self.rank, async_op)
        call.run(primitives, self.device.calc_stream)
        return primitives.wait  # type: ignore[no-any-return]


class _Started(NamedTuple):
    """The part of a ``Task`` that an operator uses."""

    call: Call
    wait: transport.Wait


@functools.lru_cache(maxsize=64)
def _members(rank: int, size: int, device: DeviceContext) -> Members:
    return Members("torch", tuple(range(size)), rank, size, device)


def all_gather_for(kernels: ShardKernels, group: Group) -> AllGather:
    """Return the all-gather of ``group``, for the messages of these kernels."""
    if not isinstance(group, ProcessGroup):
        return lambda out, x: _all_gather(as_torch(out), as_torch(x), group)
    ring = TorchRing(group, kernels.device)
    return lambda out, x: ring.enqueue(gather_call(ring, kernels, out, x))


# Names


def name_of(group: Group) -> str:
    """Name a group, for a compiled graph: that can hold text, but no group."""
    if group is None:
        return ""
    if isinstance(group, ProcessGroup):
        return "refimpl:" + group.members.key
    return "torch:" + group.group_name


def address_of(group: Group) -> tuple[str, int]:
    """Return the arguments from which :func:`named` finds ``group``."""
    rank, _ = place_in(group)
    if isinstance(group, ProcessGroup) and not torch.compiler.is_compiling():
        group.check_open()
    return name_of(group), rank


def named(name: str, rank: int) -> Group:
    """Return the group that :func:`name_of` gave this name, for the rank with this place in it."""
    library, _, key = name.partition(":")
    if library == "refimpl":
        return _refimpl_group(key, rank)
    find: Any = dist.distributed_c10d._resolve_process_group
    return find(key) if library else None


def _refimpl_group(key: str, rank: int) -> ProcessGroup:
    if in_world():
        found = [group for group in (find_group(current_world(), key),) if group is not None]
    else:  # Autograd's own thread is no rank. It works for one of this process's.
        known = (world.manager.groups.get(key) for world in open_worlds())
        found = [group for group in known if isinstance(group, ProcessGroup) and group.rank == rank]
    if len(found) != 1:
        raise InvalidArgumentError(
            f"this thread cannot tell which group is ring {key}; run the model on a rank's thread"
        )
    return found[0]


# Saving and copying. A group may lie anywhere in a model, even inside a functools.partial, so it is
# the groups themselves that learn to be pickled: as a reference, like a class or a function.


class AbsentGroup(NamedTuple):
    """Stands for a saved group in a job that has none like it. Its use is an error."""

    name: str
    ranks: tuple[int, ...]


def _ranks_of(group: Any) -> tuple[int, ...]:
    if isinstance(group, ProcessGroup):
        return group.ranks
    try:
        return tuple(dist.get_process_group_ranks(group))
    except KeyError:  # It has been destroyed.
        return ()


def _reference(group: Any) -> tuple[Any, ...]:
    return saved_group, (name_of(group), place_in(group)[0], _ranks_of(group))


def saved_group(name: str, rank: int, ranks: tuple[int, ...]) -> Group | AbsentGroup:
    """Find the open group that has a saved one's name and members. Pickles name this function."""
    try:
        group = named(name, rank)
    except (InvalidArgumentError, RuntimeError):
        return AbsentGroup(name, ranks)
    return group if ranks and _ranks_of(group) == ranks else AbsentGroup(name, ranks)


for _kind in (ProcessGroup, JobGroup, dist.ProcessGroup):
    copyreg.pickle(_kind, _reference)
