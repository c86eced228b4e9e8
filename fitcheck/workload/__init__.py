"""A Job as a live model, optimizer and step. Tracing and measuring both run this code."""
