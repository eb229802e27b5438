"""Hugging Face model folders: reading each rank's slices, and exporting."""
