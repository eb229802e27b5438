"""Building the model that a run trains: adding adapters, freezing parameters, and checking that it fits in memory."""
