"""From a run's data options to its tokenizer, examples and loaders."""
