"""Exporting a model in a quantized format: its source's own, or one that servers read."""
