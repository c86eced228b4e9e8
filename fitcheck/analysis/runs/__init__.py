"""Real runs: measuring, comparing, calibrating and benchmarking."""
