"""Expert parallelism: the sharded experts module, the all-to-all dispatch and combine, and load balancing."""
