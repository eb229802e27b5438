"""Measuring a run's metrics, and logging them."""
