"""Parameters that are split among ranks: drawing, copying and loading them."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from refimpl.comm import ProcessGroup
from refimpl.errors import InvalidArgumentError
from refimpl.sharding import shard_range
from refimpl.torch import groups
from refimpl.torch.groups import Group
from refimpl.torch.mappings import c_concat


class Split(NamedTuple):
    """How one axis is divided: it is made of ``sections``, and a rank has its range of each."""

    axis: int
    sections: tuple[int, ...]

    def widths(self, rank: int, ranks: int) -> list[int]:
        """Return the length of a rank's range of each section."""
        return [
            stop - start for start, stop in (shard_range(n, rank, ranks) for n in self.sections)
        ]

    def take(self, whole: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
        """Return a contiguous copy of a rank's shard."""
        sections = whole.split_with_sizes(self.sections, self.axis)
        ranges = [each.tensor_split(ranks, self.axis)[rank] for each in sections]
        return torch.cat(ranges, self.axis).contiguous()

    def join(self, shard: torch.Tensor, group: Group) -> torch.Tensor:
        """Gather the whole on every rank. Its gradient is the shard of the whole one's."""
        ranks = groups.world_size(group)
        widths = [self.widths(rank, ranks) for rank in range(ranks)]
        last, widest = shard.movedim(self.axis, -1), sum(widths[0])
        if len(self.sections) == 1 and widths[-1] == widths[0]:
            return c_concat(last, group).movedim(-1, self.axis)
        # An all-gather takes equal blocks, so pad them, and then put the ranges back in order.
        padded = nn.functional.pad(last, (0, widest - last.shape[-1]))
        blocks = c_concat(padded, group).tensor_split(ranks, -1)
        pieces = [
            block.split_with_sizes([*mine, widest - sum(mine)], -1)
            for block, mine in zip(blocks, widths, strict=True)
        ]
        ordered = [piece[section] for section in range(len(self.sections)) for piece in pieces]
        return torch.cat(ordered, -1).movedim(-1, self.axis)


#: For each whole parameter: its latest shard on each group, and the modules that gave it up.
_taken: Any = WeakIdKeyDictionary()
_drawing = threading.Lock()


class ShardedModule(nn.Module):
    """A module whose parameters named in ``splits`` are split over ``group``.

    ``load_state_dict`` takes whole weights, or this rank's own shards.
    """

    def __init__(self, group: Group, splits: dict[str, Split]) -> None:
        super().__init__()
        self.group, self.splits = group, splits
        self.rank, self.ranks = groups.place_in(group)

    def own_group(self) -> Group:
        """Return the group, if this rank's place in it is the one that the shards were cut for."""
        if (place := groups.place_in(self.group)) != (self.rank, self.ranks):
            raise InvalidArgumentError(
                f"this {type(self).__name__} holds the shard of rank {self.rank} of {self.ranks}, "
                f"but runs as rank {place[0]} of {place[1]}; move weights by gather_state_dict"
            )
        return self.group

    def new_shard(self, name: str, whole: Sequence[int], **like: Any) -> nn.Parameter:
        """Allocate this rank's part of a parameter, given its whole shape."""
        shape = [*whole]
        if split := self.splits.get(name):
            shape[split.axis] = sum(split.widths(self.rank, self.ranks))
        return nn.Parameter(torch.empty(shape, **like))

    def fill(self, name: str, whole: torch.Tensor) -> None:
        """Set a parameter to this rank's part of ``whole``."""
        if not whole.is_meta:
            split = self.splits.get(name)
            part = whole if split is None else split.take(whole, self.rank, self.ranks)
            getattr(self, name).detach().copy_(part)

    def shard_of(self, source: nn.Module, name: str) -> nn.Parameter | None:
        """Copy this rank's part of a module's parameter. Modules that share one share the copy."""
        whole, split = getattr(source, name), self.splits.get(name)
        if whole is None:
            return None
        latest, key = _taken.setdefault(whole, {}), (threading.get_ident(), id(self.group), split)
        earlier, sources = latest.get(key, (lambda: None, ()))
        shard: nn.Parameter | None = earlier()
        if shard is None or source in sources:
            data = whole.detach()
            data = data.clone() if split is None else split.take(data, self.rank, self.ranks)
            shard, sources = nn.Parameter(data, whole.requires_grad), weakref.WeakSet()
            latest[key] = weakref.ref(shard), sources
        sources.add(source)
        return shard

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["shard"] = self.rank, self.ranks

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        place = self.rank, self.ranks
        saved = tuple(metadata.get("shard", place))
        for name, split in self.splits.items():
            given, mine = state.get(prefix + name), getattr(self, name)
            if not isinstance(given, torch.Tensor) or mine is None or given.ndim != mine.ndim:
                continue
            is_shard = saved[1] > 1 and "shard" in metadata
            if not is_shard and given.shape[split.axis] == sum(split.sections):
                state[prefix + name] = split.take(given.detach(), *place)
            elif is_shard and saved != place:
                raise InvalidArgumentError(
                    f"{prefix}{name} was saved as the shard of rank {saved[0]} of {saved[1]}, but "
                    f"this is rank {place[0]} of {place[1]}; save gather_state_dict(model) instead"
                )
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def check_source(module: Any, kind: Any) -> None:
    """Refuse a module that would compute something else once only its parameters are copied."""
    wanted = f"from_module takes a plain nn.{kind.__name__}"
    if not isinstance(module, kind):
        raise InvalidArgumentError(f"{wanted}, not {type(module).__name__}")
    if type(module).forward is not kind.forward or "forward" in vars(module):
        raise InvalidArgumentError(
            f"{wanted}, but this {type(module).__name__} has its own forward"
        )
    hooks = (f"_{way}_{when}hooks" for way in ("forward", "backward") for when in ("", "pre_"))
    if "weight" not in module._parameters or any(getattr(module, name) for name in hooks):
        raise InvalidArgumentError(f"{wanted}; remove its hooks and parametrizations first")
    if type(module.weight) is not nn.Parameter:
        raise InvalidArgumentError(f"{wanted}, but its weight is a {type(module.weight).__name__}")


@contextmanager
def shared_generator(group: Group, whole: torch.Tensor) -> Iterator[torch.Generator | None]:
    """Give the generator from which every rank draws the same ``whole``: as a rule, torch's own.

    Ranks that are threads share that one, so each would draw what follows another's numbers. They
    all start from the state that the first of them saw, and none waits for the others.
    """
    if not (isinstance(group, ProcessGroup) and group.backend == "local" and whole.is_cpu):
        yield None
        return
    store = group.world.store
    key = group.world.manager.fresh_store_key(f"draw {[*whole.shape]} on {group.ring_id}")
    with _drawing:
        store.post(key, torch.get_rng_state().numpy().tobytes())
        first = torch.frombuffer(bytearray(store.get(f"{key}/1")), dtype=torch.uint8)
        yield (generator := torch.Generator().set_state(first))
        if torch.equal(torch.get_rng_state(), first):
            torch.set_rng_state(generator.get_state())
