"""Building a run's tokenizer, examples and loaders from its data options."""
