"""Runs a Workload on tensors that hold no data and records a Tape."""
