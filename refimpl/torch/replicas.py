"""Replicas: parameters that every rank holds whole, but applies to its own part of the data.

Each rank then finds one term of their gradient. ``c_identity`` is what sums such terms, and
:func:`sum_gradients` puts one in. The layers cannot do that for a module that they were never
given, so they search autograd's graph for one that was forgotten, and warn.
"""

import functools
import itertools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from refimpl.debug.call_site import call_site
from refimpl.errors import InvalidArgumentError
from refimpl.torch import groups, mappings
from refimpl.torch.groups import Group
from refimpl.torch.shards import ShardedModule

Module = TypeVar("Module", bound=nn.Module)

#: The groups that :func:`sum_gradients` has been given.
_summed_over: weakref.WeakSet[Any] = weakref.WeakSet()
_COLUMNS = "refimpl: the output of a column-parallel layer"


def sum_gradients(module: Module, group: Group) -> Module:
    """Make whole the gradients of a module that sees only this rank's tokens, or its heads.

    It is for a norm or a position table between sequence-parallel layers, or a norm of each head.
    While ``module`` or one inside it runs, its parameters pass through :func:`c_identity`, so
    ``backward()`` sums their gradients and nothing is left to do after it. Parallel layers inside
    are left alone.

    Returns:
        ``module`` itself, with the same class and ``state_dict``. Copies of it behave as it does.
    """
    if not isinstance(module, nn.Module) or isinstance(module, nn.ParameterList | nn.ParameterDict):
        raise InvalidArgumentError(
            f"module must be a torch.nn.Module that is called, not {type(module).__name__}"
        )
    if groups.world_size(group) > 1:
        _summed_over.add(group)
    for each in module.modules():
        if isinstance(each, ShardedModule) or not any(x._parameters for x in _holders(each)):
            continue
        hooks: Any = each._forward_pre_hooks.values()
        earlier = [hook.args[0] for hook in hooks if getattr(hook, "func", None) is _stand_in]
        if not earlier:
            each.register_forward_pre_hook(functools.partial(_stand_in, group), prepend=True)
            each.register_forward_hook(_stand_down, always_call=True)
        elif earlier[0] is not group:
            raise InvalidArgumentError(
                f"the gradients of {each} are summed over another group already; ranks that are "
                f"threads each need a copy.deepcopy of it"
            )
    return module


def _holders(module: nn.Module) -> list[nn.Module]:
    """List a module, and the children whose parameters it uses without calling them."""
    if isinstance(module, nn.MultiheadAttention):
        return [module, module.out_proj]
    lists = nn.ParameterList, nn.ParameterDict
    return [module, *(child for child in module.children() if isinstance(child, lists))]


def _stand_in(group: Group, module: nn.Module, _: Any) -> None:
    # Python looks in an object's own attributes before it asks nn.Module for a parameter.
    for holder in _holders(module):
        for name, parameter in holder._parameters.items():
            if parameter is not None:
                holder.__dict__[name] = mappings.c_identity(parameter, group)


def _stand_down(module: nn.Module, *_: Any) -> None:
    for holder in _holders(module):
        for name in holder._parameters:
            holder.__dict__.pop(name, None)


# Finding what was forgotten


def check_block(block: torch.Tensor, group: Group, nearest: int | None = None) -> None:
    """Warn of a whole value that went into this rank's block of the sequence with no mapping.

    A caller that checks at every step looks only at the ``nearest`` nodes.
    """
    if torch.compiler.is_compiling():
        _check_compiled_block(block, *groups.address_of(group))
    else:
        _search_block(block, group, nearest)


def _search_block(block: torch.Tensor, group: Group, nearest: int | None) -> None:
    for node in itertools.islice(_history(block.grad_fn, group), nearest):
        if (name := mappings.name_of(node)) in ("mp_allreduce_sum", "c_concat"):
            _warn(
                "this rank's block of the sequence was cut from a whole result of a parallel "
                "layer, so that layer's gradient will be partial; give it sequence_parallel=True, "
                "or cut the block from refimpl.torch.c_identity of its result"
            )
        elif name == "c_split":
            _search_whole(node.next_functions[0][0], group)
        elif (parameter := _parameter_of(node)) is not None:
            _warn_of(parameter, "sees only this rank's block of the sequence")


@torch.library.custom_op("refimpl::check_block", mutates_args=())
def _check_compiled_block(block: torch.Tensor, group: str, rank: int) -> None:
    """The compiler drops this call, but first runs it on fake tensors, which have a history."""


@_check_compiled_block.register_fake
def _(block: torch.Tensor, group: str, rank: int) -> None:
    _search_block(block, groups.named(group, rank), None)


def check_whole(whole: torch.Tensor, group: Group) -> None:
    """Warn of a parameter whose gradient is summed, though it went into a tensor that is whole."""
    _search_whole(whole.grad_fn, group)


def _search_whole(last: Any, group: Group) -> None:
    for node in _history(last, group):
        is_sum = mappings.name_of(node) == "c_identity"
        if is_sum and (parameter := _parameter_of(node.next_functions[0][0])) is not None:
            _warn(
                f"a {list(parameter.shape)} parameter sees all of the data on every rank, so its "
                f"gradient is whole already, and sum_gradients will multiply it by the number of "
                f"ranks; leave its module out"
            )


def mark_columns(columns: torch.Tensor) -> None:
    """Tell :func:`check_columns` that the parameters behind this output are shards."""
    # A view loses its node when it is changed in place, but its base does not.
    node: Any = (columns if columns._base is None else columns._base).grad_fn
    node.metadata[_COLUMNS] = True


def check_columns(columns: torch.Tensor, group: Group) -> None:
    """Warn of a parameter between a column-parallel layer and this input of a row-parallel one."""
    nodes = list(_history(columns.grad_fn, group))
    if any(_COLUMNS in node.metadata for node in nodes):
        for node in nodes:
            if (parameter := _parameter_of(node)) is not None:
                _warn_of(parameter, "sees only this rank's columns or heads")


def _history(last: Any, group: Group) -> Iterator[Any]:
    """Give the nodes of autograd's graph from ``last`` back, nearest first, up to any mapping."""
    nodes = [] if last is None else [last]
    seen = set(nodes)
    for node in nodes:
        yield node
        # Another autograd.Function, such as a compiled block, may hide a sum that was asked for.
        may_sum = isinstance(node, BackwardCFunction) and group in _summed_over
        if not (may_sum or mappings.name_of(node) or _COLUMNS in node.metadata):
            for earlier, _ in node.next_functions:
                if earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    nodes.append(earlier)


def _parameter_of(node: Any) -> nn.Parameter | None:
    leaf = getattr(node, "variable", None)
    return leaf if isinstance(leaf, nn.Parameter) else None


def _warn_of(parameter: nn.Parameter, where: str) -> None:
    _warn(
        f"a parameter that is not split {where}, so its gradient will be partial; give its module "
        f"to refimpl.torch.sum_gradients, unless you sum that gradient yourself or each rank has "
        f"its own. Its shape is {list(parameter.shape)}"
    )


def _warn(message: str) -> None:
    warnings.warn(f"{message}. Found at {call_site()}", stacklevel=1)
