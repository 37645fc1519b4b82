"""Static programs: a list of operators, and an executor that picks each one's stream."""

from refimpl.program.executor import Executor
from refimpl.program.plan import Step
from refimpl.program.program import Program
from refimpl.program.reshard import Replicate, Shard

__all__ = ["Executor", "Program", "Replicate", "Shard", "Step"]
