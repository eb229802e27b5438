"""The training job: its options, launch, loop, loss, optimizer and metrics."""
