"""Running a trained model with no server, for `moe-parallel eval` and `moe-parallel generate`."""
