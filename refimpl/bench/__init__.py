"""Benchmarks: the loss beside a copy of its logits, and beside its peers, in one run."""
