"""What a run of the benchmark found, and its JSON form."""

import dataclasses
import json
import types
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from refimpl import dtypes
from refimpl.errors import InvalidArgumentError

FORMAT, VERSION = "refimpl bench", 2
MAX_FILE_BYTES = 1 << 24

# What is measured through `refimpl.ops`.
COPY, FORWARD, BACKWARD, BOTH = "copy", "forward", "backward", "both in one call"
#: One of several ranks' forward kernels, with and without the check that the ranks agree.
SHARDED, UNCHECKED = "forward on 1 of 8 ranks", "forward on 1 of 8 ranks, unchecked"
#: Both passes by `refimpl.simple`.
SIMPLE = "simple.py"
#: Both passes through autograd, which is how the peers are measured too.
OURS = "refimpl"
#: Each peer's name on the command line, and in the results.
PEERS = {
    "eager": "PyTorch eager",
    "compile": "torch.compile",
    "liger": "Liger",
    "liger-parallel": "Liger vocabulary-parallel",
    "megatron": "Megatron",
    "megatron-fused": "Megatron fused",
    "torch-chunked": "PyTorch chunked",
    "cce": "Cut-Cross-Entropy",
    "fla": "FLA",
    "trl": "TRL",
    "verl": "verl",
}
LOSS, HEAD, LAYERS = "cross_entropy", "linear_cross_entropy", "parallel_linear"
#: Each operation, and the peers that have it.
OPS = {
    LOSS: ("eager", "compile", "liger", "liger-parallel", "megatron", "megatron-fused"),
    "batch_invariant": (),
    "token_stats": ("eager", "compile", "trl", "verl"),
    "kl_divergence": ("eager", "compile", "liger"),
    "dense_labels": ("eager", "compile"),
    "weighted_ids": ("eager", "compile"),
    HEAD: ("eager", "compile", "torch-chunked", "liger", "cce", "fla", "trl"),
    LAYERS: (),
}
#: The parallel layers' yardstick.
LINEAR = "nn.Linear"
#: The head's yardstick, and those of its settings that have a target. A setting follows a comma.
PRODUCTS = "three bare products"
TOKEN_WEIGHTS, EACH_TOKEN = f"{OURS}, token weights", f"{OURS}, each token with entropy"
ONE_CALL, INTO_FLOAT32 = f"{OURS}, in one call", f"{OURS}, into a float32 weight_grad"
PARALLEL_PEERS = ("liger-parallel", "megatron", "megatron-fused")
COMPILED_PEERS = ("compile", "megatron-fused")
#: How the subjects of `refimpl.bench.ladder` start.
RUNG = "rung "
THEIR_ALL_REDUCE = "torch.distributed.all_reduce"
OUR_STEP, EMPTY_STEP = "refimpl.torch.cross_entropy and backward", "an empty Function and backward"


def is_peer(subject: str) -> bool:
    """Tell whether a subject is a peer, or a setting of one."""
    return subject.partition(",")[0] in PEERS


def title(subject: str) -> str:
    """Return what the tables call a subject."""
    name, comma, setting = subject.partition(",")
    return PEERS.get(name, name) + comma + setting


@dataclass(frozen=True)
class BenchCase:
    """One problem, on one rank."""

    device: str
    rows: int
    width: int
    dtype: str
    #: Whether label smoothing and the z-loss are on.
    options: bool = False
    op: str = LOSS
    #: The head's hidden size. Other operations have 0.
    hidden: int = 0

    @property
    def nbytes(self) -> int:
        """The size of the logits, and so of their gradient."""
        return self.rows * self.width * dtypes.as_dtype(self.dtype).itemsize

    def __str__(self) -> str:
        extras = ", smoothing and z-loss" * self.options + " (CPU)" * (self.device == "cpu")
        shape = " x ".join(str(size) for size in (self.rows, self.hidden, self.width) if size)
        return f"{shape} {self.dtype}{'' if self.op in (LOSS, HEAD) else ', ' + self.op}{extras}"


@dataclass(frozen=True)
class Measurement:
    """The cost of one subject on one case. Times are medians."""

    case: BenchCase
    subject: str
    #: Between two events on a GPU. On the CPU, the same as the wall time.
    device_seconds: float
    #: From a call on an idle device until its work is done.
    wall_seconds: float
    #: The most memory in use, beyond the inputs; for the head, beyond the gradients too.
    peak_bytes: int
    #: The relative error that the check found.
    error: float
    #: Whether the GPU caught up with the host, so that ``device_seconds`` may include idle time.
    host_gaps: bool = False


@dataclass(frozen=True)
class Failure:
    """Why a subject was not timed."""

    case: BenchCase
    subject: str
    reason: str


@dataclass
class Results:
    """One run."""

    command: str
    #: The hardware and the libraries' versions.
    machine: dict[str, str]
    #: Why each peer that was asked for could not run.
    missing: dict[str, str] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    #: How long the host spends in each small call that it enqueues.
    host_seconds: dict[str, float] = field(default_factory=dict)

    def by_case(self) -> dict[BenchCase, dict[str, Measurement]]:
        """Group the measurements by case, then by subject."""
        cases: dict[BenchCase, dict[str, Measurement]] = {}
        for measurement in self.measurements:
            cases.setdefault(measurement.case, {})[measurement.subject] = measurement
        return cases

    def to_json(self) -> str:
        """Return the text that :func:`load` reads."""
        fields = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        return json.dumps(fields, indent=1) + "\n"


def load(path: Path) -> Results:
    """Read results that were saved as JSON."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
        fields = json.loads(text)
        if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
            raise ValueError("`refimpl bench --json` did not write it")
        if (version := fields.pop("version", None)) not in (1, VERSION):
            raise ValueError(
                f"it has version {version!r}, and this refimpl reads up to {VERSION}; upgrade it"
            )
        # Version 1 knew only the plain loss.
        results: Results = _build(
            Results, fields, {"op": LOSS, "hidden": 0} if version == 1 else {}
        )
        for found in results.measurements:
            if min(found.device_seconds, found.wall_seconds, found.case.nbytes) <= 0:
                raise ValueError("a time or a size is 0")
        if 0 in results.host_seconds.values():
            raise ValueError("a host time is 0")
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InvalidArgumentError(f"cannot read {path} as results: {error}") from None
    return results


def _build(kind: Any, value: Any, added: dict[str, Any]) -> Any:
    """Turn JSON's ``value`` into the annotated ``kind``, with ``added`` fields in each case."""
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints, value = get_type_hints(kind), value | added if kind is BenchCase else value
        if value.keys() != hints.keys():
            raise ValueError(f"these fields are missing or unknown: {sorted(value.keys() ^ hints)}")
        return kind(**{name: _build(hints[name], value[name], added) for name in hints})  # type: ignore[operator]
    if isinstance(kind, types.GenericAlias) and type(value) is get_origin(kind):
        item = get_args(kind)[-1]
        if isinstance(value, dict):
            return {key: _build(item, entry, added) for key, entry in value.items()}
        if isinstance(value, list):
            return [_build(item, entry, added) for entry in value]
    if kind in (str, bool) and type(value) is kind:
        return value
    if kind in (int, float) and type(value) in (int, kind) and 0 <= value < 2**63:
        return value
    raise ValueError(f"{value!r:.40} is not a valid {kind.__name__}")
