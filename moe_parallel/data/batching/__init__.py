"""Turning tokenized examples into batches: the cache, length limits, mixing, packing and the loader."""
