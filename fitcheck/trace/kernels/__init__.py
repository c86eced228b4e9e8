"""One rule a kernel. Importing this package registers them all."""

from fitcheck.trace.kernels import attention, bnb, collectives, cpu, cuda, cudnn, foreach, reads, reductions

__all__ = ["attention", "bnb", "collectives", "cpu", "cuda", "cudnn", "foreach", "reads", "reductions"]
