"""What several benchmarks share: model sizes, random weights, stand-in collectives and memory readings."""
