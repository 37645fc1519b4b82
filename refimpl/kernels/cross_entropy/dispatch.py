"""Enqueueing the loss's kernels: from tensors to pointers, a variant and a launch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from refimpl import dtypes
from refimpl.device import DeviceContext, Tensor
from refimpl.device.gpu import Gpu
from refimpl.jit.kernel_spec import MAX_THREADS, Kernel, KernelSpec, LaunchConfig, power_of_two
from refimpl.jit.launch import (
    cpu_work,
    cuda_work,
    fault_pointer,
    for_each_row,
    pointer,
    runs_cuda_kernels,
)
from refimpl.jit.template import VECTOR_BYTES, Variant, specialise
from refimpl.kernels.copy import adjacent_rows, label_rows, per_row, rows_of
from refimpl.kernels.cross_entropy import (
    cpu,
    cuda,
    launch_config,
    loss_scale,
    rank_stats,
    reduction,
)
from refimpl.kernels.cross_entropy.block_reduce import SLOT_BYTES, WARP_SIZE
from refimpl.kernels.cross_entropy.launch_config import RowLaunch
from refimpl.kernels.cross_entropy.online_softmax import (
    ForwardOutputs,
    GradArgs,
    LogitsShard,
    num_coeffs,
)
from refimpl.kernels.cross_entropy.options import (
    LossFlags,
    LossOptions,
    LossParams,
    Objective,
    lower,
)
from refimpl.kernels.rows import Rows, broadcast_rows

Configure = Callable[[Gpu, int, int, bool], RowLaunch]
_NULL = broadcast_rows(None)
_NO_MORE = [_NULL, _NULL]
PLAIN = Objective()
_outputs_at = functools.lru_cache(maxsize=256)(ForwardOutputs._make)


class Gradient(NamedTuple):
    """Where the gradient goes, and what multiplies it: a number for each row, and a mean's."""

    out: Tensor
    upstream: Tensor | None
    mean_factor: Tensor | None
    #: The upstream gradients of the entropy and the log-sum-exp: both, or neither.
    more: tuple[Tensor | None, ...] = ()


class ShardKernels:
    """The kernels for one rank's shard of logits. Each method enqueues on the calc stream.

    The other losses of the family share the kernels that read whole shards. Each has a subclass,
    with a :meth:`merge_ranks` of its own.
    """

    #: Whether to spend a kernel on finding mistakes that only deserve a warning.
    debug = False
    #: What messages call ``inputs``.
    input_names: tuple[str, ...] = ("logits", "labels", "class weights")
    #: What :meth:`merge_ranks` found besides the loss.
    more_results: tuple[Tensor, ...] = ()
    _batch_rows = 0

    def __init__(
        self,
        logits: Tensor,
        labels: Tensor | None,
        class_weight: Tensor | None,
        options: LossOptions,
        rank: int,
        ranks: int,
        objective: Objective = PLAIN,
        other: Tensor | None = None,
        unchecked: bool = False,
    ) -> None:
        """The arguments have been checked, and ``class_weight`` is contiguous ``acc_t``.

        ``other`` is a second tensor of the logits' shape, which takes the place of ``labels``.
        """
        self.device: DeviceContext = logits.device
        self.options, self.objective, self.ranks = options, objective, ranks
        self._on_gpu = runs_cuda_kernels(self.device)
        #: Whether :meth:`forward` applies; and :meth:`forward_backward`, whose sums have an order
        #: of their own. Both read a row's first column, so it must have one.
        self.can_fuse = ranks == 1 and objective.kind == "labels" and logits.shape[-1] > 0
        self.can_fuse_both = self.can_fuse and not objective.batch_invariant
        # Strided columns are summed in another order.
        describe = adjacent_rows if objective.batch_invariant else rows_of
        self.logits, logit_rows = describe(logits)
        label_words = other_rows = _NULL
        if labels is not None:
            (second, label_words), self.rows = label_rows(labels), labels.size
        elif other is not None:
            (second, other_rows), self.rows = describe(other), math.prod(logits.shape[:-1])
        width = logits.shape[-1]
        start = rank * width if options.vocab_start is None else options.vocab_start
        cols = width
        if options.vocab_size is not None:
            cols = max(0, min(width, options.vocab_size - start))
        self._shard = LogitsShard(
            logit_rows, label_words, self.rows, width, cols, start, other_rows
        )
        weighted, strided = class_weight is not None, logit_rows.col_stride != 1
        self.acc_t, self.num_coeffs, self._variant, self._merge_variant, self._params = _variants(
            logits.dtype, strided, options, objective.kind, weighted, unchecked
        )
        if other is not None:
            alike = self._is_like_logits(second, other_rows)
            self._variant = _with(self._variant, other_dtype=other.dtype, other_alike=alike)
        #: The logits, the labels or ``other``, and any weights.
        self.inputs: tuple[Tensor, ...] = (self.logits, second)
        if class_weight is not None:
            table = {"class_weight": pointer(class_weight), "weight_count": class_weight.size}
            self._params = self._params._replace(**table)  # type: ignore[arg-type]
            self.inputs += (class_weight,)

    def place_in_batch(self, first_row: int, batch_rows: int) -> None:
        """Say that these rows are a chunk of the caller's, of which errors should speak."""
        self._params, self._batch_rows = self._params._replace(first_row=first_row), batch_rows

    def local_stats(self) -> Tensor:
        """Return this rank's message, ``[1, length]``."""
        call = self._variant, self.options, self.objective, self._params.weight_count
        length, agreed = rank_stats.plan_message(self.rows, self._batch_rows or self.rows, *call)
        message = self.device.empty((1, length), self.acc_t)
        configure, variant = self._forward_launch()
        kernels = cuda.local_stats_kernel, configure, cpu.local_stats_kernel
        self._launch(
            "cross_entropy statistics", kernels, variant, (pointer(message), agreed), (), (message,)
        )
        return message

    def merge_into(self, message: Tensor) -> None:
        """Merge these columns' statistics into the message of the columns just before them."""
        chunk, shared = self.local_stats(), (self._shard.labels, self._params)
        arguments = self._gathered(message), self._gathered(chunk), *shared
        kernel, reads = rank_stats.merge_chunk_kernel, (message, chunk, *self.inputs[1:])
        for_each_row(kernel, self._merge_variant, (self.rows, 1), arguments, reads, (message,))

    def merge_ranks(self, messages: Tensor, loss: Tensor, coeffs: Tensor) -> None:
        """Turn all ranks' messages into each row's loss, and its gradient's coefficients."""
        self._merge(rank_stats.merge_ranks_kernel, messages, loss, coeffs)

    def warn_of_same_shards(self, messages: Tensor) -> None:
        """Have the next host wait warn if every rank passed the same logits."""
        fault = fault_pointer(self.device)
        arguments = self._gathered(messages), self._shard.labels, self._params, fault
        kernel, variant = rank_stats.same_shards_kernel, self._merge_variant
        for_each_row(kernel, variant, (1, 1), arguments, (messages, *self.inputs[1:]), ())

    def backward(self, coeffs: Tensor, gradient: Gradient) -> None:
        """Write the gradient."""
        kernels = cuda.backward_kernel, launch_config.backward, cpu.backward_kernel
        args, variant, reads = self._grad_args(gradient)
        arguments, writes = (pointer(coeffs), args), (gradient.out,)
        self._launch(
            "cross_entropy backward", kernels, variant, arguments, (coeffs, *reads), writes
        )

    def forward(self, loss: Tensor, coeffs: Tensor) -> None:
        """Do :meth:`local_stats` and :meth:`merge_ranks` in one kernel, on a single rank."""
        configure, variant = self._forward_launch()
        kernels = cuda.forward_kernel, configure, cpu.forward_kernel
        out = self._outputs(loss, coeffs)
        self._launch("cross_entropy forward", kernels, variant, (out,), (), (loss, coeffs))

    def forward_backward(self, loss: Tensor, coeffs: Tensor, gradient: Gradient) -> None:
        """Do :meth:`forward` and :meth:`backward` in one kernel."""
        configure = launch_config.forward_backward
        kernels = cuda.forward_backward_kernel, configure, cpu.forward_backward_kernel
        args, variant, reads = self._grad_args(gradient)
        arguments, writes = (self._outputs(loss, coeffs), args), (loss, coeffs, gradient.out)
        self._launch(
            "cross_entropy forward_and_backward", kernels, variant, arguments, reads, writes
        )

    def reduce(
        self,
        losses: Tensor | None,
        result: Tensor | None,
        factor: Tensor | None,
        token_weight: Tensor | None = None,
    ) -> None:
        """Sum ``losses`` into ``result``. With ``factor``, take the mean and store its factor."""
        pointers = pointer(losses), pointer(result), pointer(factor), _NULL.data
        scale = 1.0 if factor is None else 0.5 ** self.rows.bit_length()
        shared = scale, self.rows, self._shard.labels, self._params
        args = reduction.ReduceArgs(*pointers, pointer(token_weight), *shared)
        flags = self._variant.flags  # With soft labels each row counts as 1, as in PyTorch.
        variant = _reduce_variant(self.acc_t, flags.weighted and not flags.soft)
        reads = self.inputs[1:] if losses is None else (losses, *self.inputs[1:])
        if token_weight is not None:
            reads += (token_weight,)
        if self.rows > 2 * (count := reduction.PARTS):
            parts = self.device.empty((2, count), self.acc_t)
            arguments = args, pointer(parts[0]), pointer(parts[1])
            kernel = reduction.partial_sums_kernel
            for_each_row(kernel, variant, (count, 1), arguments, reads, (parts,))
            args = args._replace(losses=arguments[1], weights=arguments[2], rows=count)
            reads = (parts,)
        if self._on_gpu:
            work = cuda_work(self.device, *_configure_reduce(variant, args.rows), args)
        else:
            work = cpu_work(
                self.device, KernelSpec(reduction.reduce_cpu_kernel, variant), 1, 1, args
            )
        writes = [tensor for tensor in (result, factor) if tensor is not None]
        self.device.calc_stream.enqueue("cross_entropy reduce", work, reads, writes)

    def loss_scale(
        self, gradient: Gradient, class_weight: Tensor | None, coeffs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the power of two that best fits the gradient into float16, and its inverse.

        Only soft labels read ``coeffs``, so any others may call this before the forward pass.
        """
        args, _, reads = self._grad_args(gradient)
        shared = self._shard.labels, self._params, args, self.options
        masses = class_weight, coeffs if self._variant.flags.soft else None
        return loss_scale.find(self.rows, *shared, *masses, (*reads, *self.inputs[1:]))

    def _merge(
        self, kernel: Kernel, messages: Tensor, loss: Tensor, coeffs: Tensor, *more: Any
    ) -> None:
        """Enqueue a kernel with the parameters of ``merge_ranks_kernel``, and ``more``."""
        shared = self._gathered(messages), self._shard.labels, self._params
        arguments = (*shared, self._outputs(loss, coeffs), *more)
        reads, writes = (messages, *self.inputs[1:]), (loss, coeffs, *self.more_results)
        for_each_row(kernel, self._merge_variant, (self.rows, 1), arguments, reads, writes)

    def _forward_launch(self) -> tuple[Configure, Variant]:
        if not (self.objective.batch_invariant and self._on_gpu):
            return launch_config.forward, self._variant
        rows, size = self._shard.logits, self.logits.dtype.itemsize
        offsets = self.logits.address, rows.batch_stride * size, rows.row_stride * size
        if any(offset % VECTOR_BYTES for offset in offsets):
            unaligned = _with(self._variant, unaligned=True, other_alike=False)
            return launch_config.batch_invariant, unaligned
        return launch_config.batch_invariant, self._variant

    def _launch(
        self,
        label: str,
        kernels: tuple[Kernel, Configure, Kernel],
        variant: Variant,
        arguments: tuple[Any, ...],
        reads: Sequence[Tensor],
        writes: tuple[Tensor, ...],
    ) -> None:
        """Enqueue the GPU's kernel with its launch configuration, or else the CPU's kernel."""
        if self.rows == 0:
            return
        device: Any = self.device
        (on_gpu, configure, on_cpu), shard, params = kernels, self._shard, self._params
        if self._on_gpu:
            spec, launch = _configure(
                on_gpu, configure, variant, device.gpu, self.rows, shard.width
            )
            work = cuda_work(device, spec, launch.config, shard, params, *arguments, launch.split)
        else:
            spec = KernelSpec(on_cpu, variant)
            work = cpu_work(device, spec, self.rows, shard.width, shard, params, *arguments)
        reads = (*self.inputs, *reads)
        device.calc_stream.enqueue(label, work, reads, writes)

    def _gathered(self, messages: Tensor) -> rank_stats.Gathered:
        (ranks, length), classes = messages.shape, self.options.vocab_size or -1
        return rank_stats.Gathered(pointer(messages), length, ranks, self.rows, classes)

    def _outputs(self, loss: Tensor, coeffs: Tensor) -> ForwardOutputs:
        return _outputs_at((loss.address, coeffs.address, self.device.fault_address))

    def _grad_args(self, gradient: Gradient) -> tuple[GradArgs, Variant, list[Tensor]]:
        out, upstream, factor, more = gradient
        _, grad_rows = rows_of(out, may_copy=False)
        variant, reads = self._variant, [] if factor is None else [factor]
        upstream_rows = _upstream_rows(upstream, reads)
        more_rows = [_upstream_rows(x, reads) for x in more] if more else _NO_MORE
        if not variant.strided and not self._is_like_logits(out, grad_rows):
            variant = variant._replace(strided=True)
        return GradArgs(grad_rows, upstream_rows, pointer(factor), *more_rows), variant, reads

    def _is_like_logits(self, x: Tensor, theirs: Rows[float]) -> bool:
        """Tell whether a vector of logits is a vector of ``x`` too, in every row."""
        logits = self._shard.logits
        if theirs.col_stride != 1:
            return False
        if not self._on_gpu:
            return True  # The CPU's vectors need no alignment.
        if (self.logits.address - x.address) % VECTOR_BYTES or x.dtype != self.logits.dtype:
            return False
        if logits[1:] == theirs[1:]:
            return True
        # Modulo a vector, each must advance by the same step from any row to the next.
        steps = {rows.row_stride for rows in (logits, theirs)}
        for rows in (logits, theirs):
            if rows.rows_per_batch < self.rows:
                steps.add(rows.batch_stride - (rows.rows_per_batch - 1) * rows.row_stride)
        return len({step * x.dtype.itemsize % VECTOR_BYTES for step in steps}) == 1


def _upstream_rows(upstream: Tensor | None, reads: list[Tensor]) -> Rows[float]:
    """Describe an upstream gradient to a kernel, and note that the kernel reads it."""
    if upstream is None:
        return _NULL
    upstream, rows = per_row(upstream)
    reads.append(upstream)
    return rows


# A training loop makes the same few calls at every step, so what follows from them is cached.


@functools.lru_cache(maxsize=256)
def _variants(
    dtype: dtypes.DType,
    strided: bool,
    options: LossOptions,
    kind: str,
    weighted: bool,
    unchecked: bool,
) -> tuple[dtypes.DType, int, Variant, Variant, LossParams]:
    """Return ``acc_t``, ``num_coeffs()``, the variants for logits and messages, and the numbers."""
    acc_t, (flags, params) = dtypes.compute_dtype(dtype), lower(options, kind, weighted)
    variant = Variant(dtype, strided, flags._replace(unchecked=unchecked))
    for_messages = Variant(acc_t, flags=variant.flags._replace(flipped=False))
    return acc_t, specialise(num_coeffs, variant.constants())(), variant, for_messages, params


@functools.lru_cache(maxsize=256)
def _with(variant: Variant, **flags: Any) -> Variant:
    return variant._replace(flags=variant.flags._replace(**flags))


@functools.cache
def _reduce_variant(acc_t: dtypes.DType, weighted: bool) -> Variant:
    return Variant(acc_t, flags=LossFlags(weighted=weighted))


@functools.lru_cache(maxsize=1024)
def _configure_reduce(variant: Variant, rows: int) -> tuple[KernelSpec, LaunchConfig]:
    block = power_of_two(rows, WARP_SIZE, MAX_THREADS), 1, 1
    spec = KernelSpec(reduction.reduce_cuda_kernel, variant)
    return spec, LaunchConfig((1, 1, 1), block, SLOT_BYTES)


@functools.lru_cache(maxsize=1024)
def _configure(
    kernel: Kernel, configure: Configure, variant: Variant, gpu: Gpu, rows: int, width: int
) -> tuple[KernelSpec, RowLaunch]:
    vectors = width if variant.strided else width * variant.dtype.itemsize // VECTOR_BYTES
    most_threads = MAX_THREADS
    if variant.flags.kl and kernel is cuda.local_stats_kernel:
        most_threads = launch_config.KL_MAX_THREADS
        configure = launch_config.forward_kl if configure is launch_config.forward else configure
    launch = configure(gpu, rows, vectors, not variant.strided)
    return KernelSpec(kernel, _with(variant, staged=launch.staged), most_threads), launch
