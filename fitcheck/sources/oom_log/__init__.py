"""Reads a log of any size for the failure that ended its run."""
