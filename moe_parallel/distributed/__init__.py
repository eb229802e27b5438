"""Ranks, meshes, collectives and DTensor shards. It knows no model."""
