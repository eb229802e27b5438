"""The files that moe_parallel writes: their names, their folders, and writing them atomically."""
