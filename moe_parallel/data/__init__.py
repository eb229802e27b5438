"""Turning data files into batches: reading, chat masks, tokenization and its cache, packing, and the loader."""
