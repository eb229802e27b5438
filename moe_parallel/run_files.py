"""The files in which a run describes itself, in its output folder."""

METRICS = "metrics.jsonl"
LOAD = "expert_load.json"  # for each layer, each expert's tokens over the layer's mean
RUN = "run.json"  # the label, a line about the run, and its options
TRACE = "profile/trace.json"
SHARDED = "sharded"  # our checkpoint, inside a trainer's
