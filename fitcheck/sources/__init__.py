"""The outside world, read into spec: models, GPUs, recipes, logs and stored files."""
