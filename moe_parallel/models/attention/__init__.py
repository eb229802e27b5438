"""Attention over packed sequences, and the kernels that compute it."""
