"""Runs a Workload on a real device, phase by phase."""
