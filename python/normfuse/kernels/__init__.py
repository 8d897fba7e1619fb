"""Triton kernels, and how each is compiled. Nothing here imports torch."""
