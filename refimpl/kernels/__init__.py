"""Numba kernels for the GPU and the CPU, with their compiler, cache and launcher.

Start with ``row_math.py`` (the merge), then ``loss_cuda.py`` (the tuned kernels).
"""
