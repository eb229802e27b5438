"""Weights on disk: reading each rank's slices of a checkpoint, and writing a model out."""
