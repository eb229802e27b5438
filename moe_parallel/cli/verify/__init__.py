"""`moe-parallel verify`."""
