"""Calling someone else's code on several ranks, such that nothing it does can stop the checker.

The checker holds a ``Team``. That starts a nursery process, which imports the framework once and
forks the ranks, so that replacing them after a crash or a hang is cheap.
"""
