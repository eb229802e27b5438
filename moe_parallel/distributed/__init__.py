"""Ranks, meshes, collectives and DTensor shards. Nothing in this package depends on a model."""
