"""Generating answers to many prompts on a sharded model, and scoring them."""
