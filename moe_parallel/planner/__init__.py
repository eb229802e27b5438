"""Estimates from a model's sizes alone: peak memory, communication volume and FLOPs."""
