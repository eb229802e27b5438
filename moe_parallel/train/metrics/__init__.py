"""What a run measures, and where that is logged."""
