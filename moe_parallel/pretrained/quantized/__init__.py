"""The quantized formats of released models, as their configs state them and as their tensors are stored."""
