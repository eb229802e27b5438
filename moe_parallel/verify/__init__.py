"""Comparing a sharded run with plain transformers on one process, for `moe-parallel verify`."""
