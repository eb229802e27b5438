"""Fused kernels for a model's norms and its rotary position embedding."""
