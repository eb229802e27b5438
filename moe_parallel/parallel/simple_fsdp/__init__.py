"""`--fsdp_mode graph`: SimpleFSDP, in which FSDP's collectives are nodes of one compiled graph."""
