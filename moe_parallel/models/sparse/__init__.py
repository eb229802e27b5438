"""Sparse and compressed attention on packed sequences, with the families' own indexers and compressors."""
