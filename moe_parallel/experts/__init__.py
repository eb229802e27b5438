"""Expert parallelism: finding the experts, the all-to-all dispatch and combine, and load balancing."""
