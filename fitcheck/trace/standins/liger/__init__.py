"""Liger 0.8: its loss, and its kernels for the layers."""

from fitcheck.trace.standins.liger.layers import patch_layers
from fitcheck.trace.standins.liger.loss import head_loss

__all__ = ["head_loss", "patch_layers"]
