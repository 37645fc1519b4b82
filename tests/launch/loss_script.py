"""A user's script: the same under every launcher, and under none."""

import sys

import numpy as np

import refimpl
from refimpl import ops

RNG = np.random.default_rng(0)
LOGITS, LABELS = RNG.normal(size=(8, 1001)).astype("float32"), RNG.integers(1001, size=8)


def loss(group):
    start, stop = refimpl.shard_range(1001, group.rank, group.size)
    x, y = group.device.array(LOGITS[:, start:stop]), group.device.array(LABELS)
    return ops.cross_entropy(x, y, group, vocab_start=start, reduction="mean").loss.numpy().item()


def expected():
    z = LOGITS.astype("float64")
    return np.mean(np.log(np.exp(z).sum(axis=1)) - z[range(8), LABELS])


if __name__ == "__main__":
    with refimpl.init(timeout=60) as group:
        who = f"rank {group.rank} of {group.size} on {group.backend}"
        sys.stdout.write(f"{who}: loss {loss(group)}; arguments {sys.argv[1:]}\n")
