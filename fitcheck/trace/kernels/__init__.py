"""One rule a kernel. Importing this package registers them all."""

from fitcheck.trace.kernels import attention, bnb, collectives, cpu, cuda, foreach, reads

__all__ = ["attention", "bnb", "collectives", "cpu", "cuda", "foreach", "reads"]
