"""The cases that gpu.py measures and checks on one GPU."""
