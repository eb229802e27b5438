"""Weights on disk: Hugging Face folders in `hf`, and our resumable format in `resume`."""
