"""FlashAttention-2. transformers calls it when it is given that `attn_implementation`, so nothing is changed here."""

from fitcheck.workload.kernels.library import KernelLibrary

Library = KernelLibrary
