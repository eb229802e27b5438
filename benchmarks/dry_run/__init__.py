"""Counting the kernels of a step without running them, and fitting the time model to those counts."""
