"""The fused head beside its peers: time, memory and accuracy, for several settings of each."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import refimpl.torch
from refimpl.bench import autograd, peers
from refimpl.bench.results import (
    EACH_TOKEN,
    HEAD,
    INTO_FLOAT32,
    ONE_CALL,
    OURS,
    PRODUCTS,
    TOKEN_WEIGHTS,
    BenchCase,
    Measurement,
)
from refimpl.bench.timer import Timer
from refimpl.bench.workload import WrongResultError
from refimpl.device import DeviceContext
from refimpl.dtypes import Array

#: From the hidden states, the weight and the labels: the mean loss, and the two gradients.
Step = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]

#: The relative error that passes in a weight's gradient of 16 bits, and in a wider one.
_NARROW_TOLERANCE, _TOLERANCE = 0.05, 1e-3
_REFERENCE_ROWS = 1024


class HeadWorkload:
    """A head's inputs, and its loss and gradients from logits that are not rounded."""

    def __init__(
        self, device: DeviceContext, case: BenchCase, inputs: Sequence[Array] = ()
    ) -> None:
        self.device, self.case = device, case
        place, dtype = device.name, getattr(torch, case.dtype)
        if inputs:
            hidden, weight, labels = (torch.from_numpy(x).to(place) for x in inputs)
        else:
            random = torch.Generator(place).manual_seed(0)
            draw = functools.partial(torch.randn, generator=random, device=place)
            hidden = draw(case.rows, case.hidden)
            weight = draw(case.width, case.hidden) / case.hidden**0.5
            labels = torch.randint(case.width, (case.rows,), generator=random, device=place)
        self.inputs = hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(), labels

        wide = torch.float32 if dtype.itemsize == 2 else torch.float64
        hidden, weight = (x.detach().to(wide).requires_grad_() for x in self.inputs[:2])
        self._loss, count = 0.0, (labels != -100).sum()
        for start in range(0, case.rows, _REFERENCE_ROWS):
            rows = slice(start, start + _REFERENCE_ROWS)
            loss = F.cross_entropy(hidden[rows] @ weight.T, labels[rows], reduction="sum") / count
            loss.backward()  # type: ignore[no-untyped-call]
            self._loss += loss.item()
        self._gradients: tuple[Any, Any] = hidden.grad, weight.grad

    def check(self, loss: Tensor, *gradients: Tensor) -> float:
        """Return the relative error of the weight's gradient, or raise if anything is far off."""
        tolerance = _NARROW_TOLERANCE if self.inputs[0].itemsize == 2 else _TOLERANCE
        errors = {"loss": abs(loss.item() - self._loss) / (self._loss or 1)}
        for name, found, wanted in zip(
            ("hidden", "weight"), gradients, self._gradients, strict=True
        ):
            errors[f"{name} gradient"] = ((found - wanted).norm() / wanted.norm()).item()
        for name, error in errors.items():
            if not error <= tolerance:
                raise WrongResultError(f"its {name} is wrong: the relative error is {error:.2g}")
        return errors["weight gradient"]


def subjects(case: BenchCase, chosen: Sequence[str]) -> Iterator[tuple[str, Step]]:
    """Name each setting of ours and of the ``chosen`` peers, and give its step."""
    yield PRODUCTS, _bare_products
    yield OURS, _through_autograd(_ours)
    yield TOKEN_WEIGHTS, _through_autograd(_ours_with_token_weights)
    yield EACH_TOKEN, _through_autograd(_ours_for_each_token)
    yield ONE_CALL, functools.partial(refimpl.torch.linear_cross_entropy_and_grad, reduction="mean")
    yield INTO_FLOAT32, _in_one_call(case, True, None)
    for share in (4, 16, 64):
        loss = functools.partial(_ours, workspace_bytes=_workspace_bytes(case, share))
        yield f"{OURS}, workspace of 1/{share} of the logits", _through_autograd(loss)
    for share in (4, 8, 16, 32, 64):  # Among these are the sizes of Liger's chunks.
        yield (
            f"{OURS}, into a weight_grad of its type, workspace of 1/{share} of the logits",
            _in_one_call(case, False, _workspace_bytes(case, share)),
        )
    for peer in chosen:
        for setting, theirs in _settings_of(peer).items():
            yield f"{peer}, {setting}" if setting else peer, _through_autograd(theirs)


def measure(subject: str, step: Step, workload: HeadWorkload, timer: Timer) -> Measurement:
    """Check a step, then time it. Its memory is counted beyond the two gradients."""
    device, run = workload.device, functools.partial(step, *workload.inputs)
    try:
        with autograd.on_torchs_stream(device):
            found = run()
            error = 0.0 if subject == PRODUCTS else workload.check(*found)
            # A gradient that is added into was there before the step.
            made = sum(x.nbytes for x, y in zip(found[1:], run()[1:], strict=True) if x is not y)
            del found
            peak = max(0, autograd.peak_bytes(device, run) - made)
            device_seconds, wall_seconds, gaps = timer.times([run])
    finally:
        torch.cuda.empty_cache()
    return Measurement(workload.case, subject, device_seconds, wall_seconds, peak, error, gaps)


@torch.no_grad()
def _bare_products(hidden: Tensor, weight: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    logits = hidden @ weight.T
    return logits[0, 0], logits @ weight, logits.T @ hidden


def _through_autograd(loss_of: peers.Loss) -> Step:
    def step(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        loss = loss_of(hidden, weight, labels)
        return loss.detach(), *torch.autograd.grad(loss, (hidden, weight))

    return step


def _workspace_bytes(case: BenchCase, share: int) -> int:
    # No workspace may be smaller than 8 columns of the logits.
    return max(case.nbytes // share, 8 * case.nbytes // min(case.rows, case.width))


def _in_one_call(case: BenchCase, wide: bool, workspace: int | None) -> Step:
    dtype = getattr(torch, case.dtype)
    dtype = torch.promote_types(dtype, torch.float32) if wide else dtype
    total = torch.zeros(case.width, case.hidden, dtype=dtype, device=case.device)
    options: Any = {"reduction": "mean", "weight_grad": total, "workspace_bytes": workspace}
    return lambda *inputs: refimpl.torch.linear_cross_entropy_and_grad(*inputs, **options)


def _ours(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Any) -> Tensor:
    return refimpl.torch.linear_cross_entropy(hidden, weight, labels, reduction="mean", **options)


def _ours_with_token_weights(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return _ours(hidden, weight, labels, token_weight=torch.ones_like(labels, dtype=torch.float32))


def _ours_for_each_token(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    stats = refimpl.torch.linear_token_stats(hidden, weight, labels)
    return (0 * stats.entropy - stats.log_prob).sum() / (labels != -100).sum()


def _settings_of(peer: str) -> dict[str, peers.Loss]:
    if peer == "eager":
        return {"": lambda h, w, y: F.cross_entropy(h @ w.T, y)}
    if peer == "compile":
        torch.compiler.reset()
        return {"": peers.compiled(lambda h, w, y: F.cross_entropy((h @ w.T).float(), y))}
    theirs = peers.load(HEAD, peer)
    if peer == "torch-chunked":
        return {"": functools.partial(vars(F)["linear_cross_entropy"], options=theirs())}
    if peer == "fla":
        return {"": lambda h, w, y: theirs(h, y, w)}
    if peer == "trl":  # With its trainers' chunks.
        return {"": lambda h, w, y: _trl(theirs, h, w, y)}
    if peer == "liger":
        settings = [(1, None), (4, None), (16, None), (16, torch.float32)]
        return {
            f"chunk_mem_const={size}{' and float32 sums' if sums else ''}": functools.partial(
                _liger, theirs, size, sums
            )
            for size, sums in settings
        }
    return {"": theirs}


def _trl(function: Any, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    options = 1.0, 32768, None, 1.0, ("entropy",)
    log_prob: Tensor = function.apply(hidden, weight, None, labels.clamp(min=0), *options)[0]
    return -(log_prob * (labels != -100)).sum() / (labels != -100).sum()


def _liger(function: Any, size: int, sums: Any, *inputs: Tensor) -> Tensor:
    # Only the autograd function takes the size of the chunks, and only by position.
    defaults = None, None, -100, 0.0, 0.0, "mean", None, False
    loss: Tensor = function.apply(*inputs, *defaults, sums, False, False, False, None, None, size)[
        0
    ]
    return loss
