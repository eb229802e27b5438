"""From files to batches: sources, rows, shapes, tokens, a cache, packed rows, and the rows of each step and rank."""
