"""Writing a model or an adapter in the files that transformers, PEFT and inference servers load."""
