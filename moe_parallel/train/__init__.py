"""The training job: its options, launch, trainer, checkpoints and metrics."""
