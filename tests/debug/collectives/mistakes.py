"""Programs for three ranks whose calls do not fit, each with a pattern for its report."""

import numpy as np

from refimpl import ops


def _x(group, size=4, dtype=np.float32):
    return group.device.array(np.ones(size, dtype))


def operation(group):
    x = _x(group)
    (group.broadcast if group.rank == 1 else group.all_reduce)(x, x)
    return x.numpy()


def count(group):
    x = _x(group, 5 if group.rank == 2 else 4)
    group.all_reduce(x, x)
    return x.numpy()


def shape(group):
    x = _x(group, [6, (2, 3), (3, 2)][group.rank])
    group.all_reduce(x, x)
    return x.numpy()


def dtype(group):
    x = _x(group, dtype=np.int32 if group.rank == 0 else np.float32)
    group.all_reduce(x, x)
    return x.numpy()


def reduction(group):
    x = _x(group)
    group.barrier()
    return (ops.c_allreduce_max if group.rank == 1 else ops.c_allreduce_sum)(x, group).numpy()


def root(group):
    x = _x(group)
    group.broadcast(x, x, root=group.rank % 2)
    return x.numpy()


def order(group):
    x, y = _x(group), _x(group, 8)
    for each in (y, x) if group.rank == 1 else (x, y):
        group.all_reduce(each, each, sync_op=False)


def splits(group):
    sent = [1, 1, 2] if group.rank == 0 else [1, 1, 1]
    group.all_to_all(out := _x(group, 3), _x(group, sum(sent)), [1, 1, 1], sent)
    return out.numpy()


def transfer(group):
    if group.rank == 0:
        group.send(_x(group, 4), 2)
    if group.rank == 2:
        group.recv(_x(group, 6), 0)


def lone_send(group):
    """NCCL may finish a small send with no recv. The first pair of calls connects the two."""
    x = _x(group)
    if group.rank == 0:
        group.send(x, 1)
        group.send(x, 1)
    if group.rank == 1:
        group.recv(x, 0)


def lone_recv(group):
    if group.rank == 2:
        group.recv(_x(group), 0)
    group.barrier()


def skipped(group):
    x = _x(group)
    for _ in range(2 if group.rank == 1 else 3):
        group.all_reduce(x, x)


def sends_in_a_cycle(group):
    group.connect(ring_exchange=True)
    x = _x(group, 1 << 23)  # Too large for any library to buffer.
    group.send(x, (group.rank + 1) % 3)
    group.recv(x, (group.rank - 1) % 3)


def both_send_first(group):
    """As a pair's first calls, these make NCCL fail where it would otherwise hang."""
    if group.rank < 2:
        group.send(x := _x(group, 1 << 23), 1 - group.rank)
        group.recv(x, 1 - group.rank)


def opposite_groups(group):
    groups = [group.new_group(range(3)) for _ in range(2)]
    for each in groups[:: 1 if group.rank else -1]:
        each.all_reduce(x := _x(group), x)


def opposite_groups_without_waits(group):
    groups = [group.new_group(range(3)) for _ in range(2)]
    for each in groups:  # On a GPU the host waits for its peers in a communicator's first call.
        each.all_reduce(x := _x(group), x)
    for each in groups[:: 1 if group.rank else -1]:
        each.all_reduce(x := _x(group), x, sync_op=False)


def cycle_of_groups(group):
    """Each two ranks share one group only, so no two disagree on an order."""
    pairs = [group.new_group([rank, (rank + 1) % 3], eager_connect=True) for rank in range(3)]
    x = _x(group)
    for each in (pairs[group.rank], pairs[group.rank - 1]):
        each.all_reduce(x, x)


def connects_in_a_cycle(group):
    for other in (group.rank + 1, group.rank - 1):
        group.new_group([group.rank, other % 3], eager_connect=True)


def send_crosses_a_gather(group):
    """Unchecked, each message arrives in the other's place, and nothing fails."""
    x, out = _x(group), _x(group, 12)
    if group.rank == 1:
        with group.coalesce():
            group.send(x, 0)
    group.gather(out, x, root=0)
    if group.rank == 0:
        with group.coalesce():
            group.recv(x, 1)


MISTAKES = {
    operation: r"on the operation:.*rank 1 +broadcast\(4 x float32, root 0\)",
    count: (
        r"sequence number 1 on ring 0\); .* on the count:.*rank 2 +all_reduce\(5 x float32, sum\)"
    ),
    shape: r"on the shape:.*rank 1 +all_reduce\(6 x float32, shape \[2, 3\], sum\).*\[3, 2\]",
    dtype: r"on the type:\n +rank 0 +all_reduce\(4 x int32, sum\)",
    reduction: (
        r"number 2 on ring 0\); .* on the reduction:.*rank 1 +all_reduce\(4 x float32, max\)"
    ),
    root: r"on the root:.*rank 1 +broadcast\(4 x float32, root 1\)",
    order: r"number 1 on ring 0\); .* on the count:.*rank 1 +all_reduce\(8 x float32, sum\)",
    splits: r"rank 0 sends 2 elements to rank 2, which expects 1",
    transfer: r"rank 0 +send\(4 x float32, to rank 2\).*rank 2 +recv\(6 x float32, from rank 0\)",
    lone_send: r"rank 1 skipped it:\n +rank 0 +send\(4 x float32, to rank 1\), sequence number 2",
    lone_recv: r"ranks 0, .*wait for each other.*barrier\(\).*rank 2 +recv, while connecting",
    skipped: r"rank 1 skipped it:(?=.*rank 1 +has finished).*all_reduce.*sequence number 3",
    sends_in_a_cycle: r"ranks 0, 1, 2 wait for each other.*rank 2 +send\(.* to rank 0\).*coalesce",
    both_send_first: r"ranks 0, 1 wait for each other.*rank 1 +send\(.* to rank 0\).*coalesce",
    opposite_groups: r"ranks 0, [12].*(different|opposite) orders",
    opposite_groups_without_waits: r"ranks 0, [12] make their calls in different orders",
    cycle_of_groups: r"ranks 0, 1, 2 wait for each other.*ring 0\[0,1\].*0\[1,2\].*0\[0,2\]",
    connects_in_a_cycle: r"deadlock.*ranks 0, 1, 2 .*wait for each other.*while connecting",
    send_crosses_a_gather: r"ranks 0, 1 make their calls in different orders.*after gather",
}
