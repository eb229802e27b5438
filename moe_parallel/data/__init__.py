"""From files to batches: rows, then examples, then the rows of each step and rank."""
