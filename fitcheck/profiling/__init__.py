"""A user's own model: tracing, timing and operator benchmarks."""
