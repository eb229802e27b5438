"""From tokenized examples to batches: the cache, length limits, mixing, packing and the loader."""
