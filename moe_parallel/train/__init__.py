"""The training job: its launch, data, model, trainer, checkpoints, metrics and output folder."""
