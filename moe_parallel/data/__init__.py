"""From files to batches: reading examples, chat masks, tokenizing and its cache, packing, and the loader."""
