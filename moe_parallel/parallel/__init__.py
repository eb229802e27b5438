"""What is applied around the experts: FSDP2, TP, SP, CP, activation checkpointing and torch.compile."""
