"""What serving a model takes, under transformers or vLLM."""
