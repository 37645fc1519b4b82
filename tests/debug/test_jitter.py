"""Jitter makes a race corrupt data, the same way for the same seed, and spares right programs."""

import time

import numpy as np
import pytest

import refimpl
from refimpl import InvalidArgumentError, debug
from refimpl.debug import jitter


@pytest.fixture(autouse=True)
def _patience_for_a_loaded_machine(monkeypatch):
    monkeypatch.setattr(jitter, "PATIENCE_SECONDS", 60)


def pipeline(seed, waits=False, pause=0.0, batches=6):
    with refimpl.open_device() as device:
        calc, loader = device.calc_stream, device.new_stream("loader")
        buffer, used = device.array([0]), device.array(np.zeros((batches, 1), int))
        with debug.watch(device, races=waits, jitter=seed):
            for batch in range(batches):
                device.copy(buffer, [batch + 1], loader)
                time.sleep(pause)
                if waits:
                    calc.wait(loader.record())
                device.copy(used[batch], buffer)
                if waits:
                    loader.wait(calc.record())
            return tuple(used.numpy()[:, 0])


def test_a_seed_repeats_its_corruption_however_fast_the_host_is():
    outcomes = [pipeline(seed) for seed in range(12)]
    assert len(set(outcomes) - {(1, 2, 3, 4, 5, 6)}) >= 8
    for pause in (0, 0, 0.002):
        assert [pipeline(seed, pause=pause) for seed in range(12)] == outcomes


def test_a_long_program_repeats_too():
    assert pipeline(1, batches=700) == pipeline(1, batches=700) != pipeline(2, batches=700)


def test_waits_are_kept():
    assert {pipeline(seed, waits=True) for seed in range(12)} == {(1, 2, 3, 4, 5, 6)}


def test_reading_before_the_wait_is_sometimes_right():
    def step(group, seed):
        x = group.device.array([1])
        with debug.watch(group.device, races=False, jitter=seed):
            group.all_reduce(x, x, sync_op=False)
            return x.numpy()[0]

    def outcomes():
        return [refimpl.spawn(step, 2, args=(seed,), backend="local")[0] for seed in range(8)]

    assert set(first := outcomes()) == {1, 2}
    assert outcomes() == first


def test_polling_lets_time_pass():
    with refimpl.open_device() as device, debug.watch(device, jitter=0):
        x = device.array([1])
        event = device.calc_stream.record()
        while not event.is_completed():
            time.sleep(0.001)
        assert x.unsafe_view()[0] == 1


def test_a_wait_that_it_cannot_see_ends_in_time(monkeypatch):
    monkeypatch.setattr(jitter, "PATIENCE_SECONDS", 0.05)
    with refimpl.open_device() as device, debug.watch(device, jitter=0):
        x = device.array([1])
        device.calc_stream.record().block()
        assert x.unsafe_view()[0] == 1


def test_a_failure_on_a_stream_is_raised():
    def run():
        with refimpl.open_device() as device, debug.watch(device, jitter=0):
            for name in ("a", "b", "c"):
                device.new_stream(name).enqueue("bad", lambda: 1 / 0)
            device.calc_stream.enqueue("good", int)

    with pytest.raises(ZeroDivisionError):
        run()


def test_it_is_for_the_cpu_and_once(device):
    with (
        pytest.raises(InvalidArgumentError, match="already" if device.kind == "cpu" else "CPU"),
        debug.watch(device, jitter=1),
        debug.watch(device, jitter=2),
    ):
        pass
