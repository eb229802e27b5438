"""What is applied around the experts: FSDP2, recompute, the gradient norm and the memory estimate."""
