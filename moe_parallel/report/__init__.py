"""The HTML page that compares runs, for `moe-parallel report`."""
