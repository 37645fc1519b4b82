"""What debugging costs, off and on: ``python -m tests.debug.measure [BACKEND]``.

Off, the only cost is a look at an empty list at each hook. So a small all-reduce is timed as it
is, and with those hooks cut out of the running code, in shuffled turns. The cut code is timed
twice: that control should show no difference, and so shows the noise.
"""

import ast
import inspect
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import numpy as np

import refimpl
from refimpl.comm.context import CommContext
from refimpl.device import DeviceContext, Event, Stream
from refimpl.launch.backends import ON_GPU


class _CutHooks(ast.NodeTransformer):
    def visit_For(self, loop):
        return ast.Pass() if ast.unparse(loop.iter).endswith("observers") else loop

    def visit_If(self, branch):
        is_hook = ast.unparse(branch.test).endswith("observers")
        return ast.Pass() if is_hook else self.generic_visit(branch)


def _recompiled(function, transformer):
    (method,) = transformer.visit(ast.parse(textwrap.dedent(inspect.getsource(function)))).body
    if function.__code__.co_freevars:  # It calls super(). Keep that cell, even if the call is cut.
        method.body.insert(0, ast.Nonlocal(["__class__"]))
    # Any annotation is left unevaluated, as in the module.
    tree = ast.parse("from __future__ import annotations\nclass Owner: pass")
    tree.body[1].body = [method]
    exec(compile(ast.fix_missing_locations(tree), "cut", "exec"), names := {})
    return getattr(names["Owner"], function.__name__).__code__


def hooked_functions(group):
    owners = {CommContext, DeviceContext, Event, Stream, type(group.device.calc_stream)}
    return [
        function
        for owner in owners
        for function in vars(owner).values()
        if inspect.isfunction(function) and function.__name__ != "__init__"
        if {"observers", "_observers"} & set(function.__code__.co_names)
    ]


def _time_calls(group, x, calls):
    # The CPU's streams are threads, whose work must not count. A GPU's take no time of the host's.
    clock = time.thread_time if group.device.kind == "cpu" else time.perf_counter
    for _ in range(calls // 2):  # Python specialises new code during its first calls.
        group.all_reduce(x, x)
    start = clock()
    for _ in range(calls):
        group.all_reduce(x, x)
    seconds = clock() - start
    group.device.synchronize()
    return seconds / calls


def off(group, rounds=10_000, calls=40):
    """Return a call's seconds on the host in each round: with hooks, without, and without again."""
    hooked = hooked_functions(group)
    original = [function.__code__ for function in hooked]
    whole, cut = ([_recompiled(f, t) for f in hooked] for t in (ast.NodeTransformer(), _CutHooks()))
    x, seconds = group.device.array(np.zeros(256, np.float32)), np.empty((3, rounds))
    rng = np.random.default_rng(0)
    for turn in range(rounds):
        for version in rng.permutation(3):
            for function, code in zip(hooked, (whole, cut, cut)[version], strict=True):
                function.__code__ = code.replace()  # A copy, so none keeps a lucky place in memory.
            seconds[version, turn] = _time_calls(group, x, calls)
    for function, code in zip(hooked, original, strict=True):
        function.__code__ = code
    return seconds


def excess(seconds, baseline):
    """Give the median excess over the same round's baseline, with its bootstrap 95% interval."""
    shares = seconds / baseline - 1
    medians = np.median(np.random.default_rng(0).choice(shares, (1000, len(shares))), axis=1)
    low, high = np.quantile(medians, [0.025, 0.975])
    return f"{np.median(shares):+.2%} ({low:+.2%} to {high:+.2%})"


def workload(group, operations):
    """Enqueue on three streams, with views, new tensors and collectives, and never wait."""
    device = group.device
    calc, loader = device.calc_stream, device.new_stream("loader")
    table, x = device.array(np.zeros((64, 64), np.float32)), device.array(np.zeros(64, np.float32))
    loader.wait(calc.record())
    for step in range(operations // 4):
        part = table[step % 64] if step % 2 else table[:, step % 64]
        device.copy(part, x, loader)
        calc.wait(loader.record())
        device.copy(new := device.empty(64, np.float32), part)
        group.all_reduce(new, new)
        device.copy(x, new)
        loader.wait(calc.record())
        yield


def on(group, operations=100_000):
    """Return, for each fifth of the operations, the microseconds for one and the live objects."""
    marks, start = [], time.thread_time()
    for step, _ in enumerate(workload(group, operations), 1):
        if step % (operations // 20) == 0:
            now = time.thread_time()
            marks.append((round(5e6 * (now - start) / operations), sys.getallocatedblocks()))
            start = now
    return marks


def main(backend="local"):
    whole, cut, control = refimpl.spawn(off, 1, backend=backend)[0]
    print(f"an all_reduce: {1e6 * np.median(whole):.1f} us")
    print(f"its hooks: {excess(whole, cut)}; the control: {excess(control, cut)}")
    nranks = 1 if backend in ON_GPU else 2  # Ranks that share a GPU would time its turns.
    with tempfile.TemporaryDirectory() as folder:
        both = {"debug": True, "trace": Path(folder, "trace.json")}
        for name, options in (("off", {}), ("debug", {"debug": True}), ("debug, trace", both)):
            times = refimpl.spawn(on, nranks, backend=backend, **options)[0]
            print(f"{name}: us for an operation, and objects, by fifths: {times}")


if __name__ == "__main__":
    main(*sys.argv[1:])
