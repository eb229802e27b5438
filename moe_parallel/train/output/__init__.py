"""A run's output folder: its lock, its record, its disk space and its export."""
