"""From a model's spec to the model that a run trains: its adapters, what is frozen, and whether it fits."""
