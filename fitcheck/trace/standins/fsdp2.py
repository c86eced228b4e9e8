"""FSDP2 runs in the same cluster, and offloads by the same means, as FSDP."""

from fitcheck.trace.standins.fsdp import after_load, installed

__all__ = ["after_load", "installed"]
