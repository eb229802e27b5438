"""`moe-parallel report`."""
