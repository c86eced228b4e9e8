"""What the stand-ins of the losses that never hold all the logits share."""

import torch
from torch import Tensor


def compute_dtype(hidden: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else hidden.dtype


def matmul_flops(hidden: Tensor, weight: Tensor) -> int:
    return int(2 * hidden.numel() * len(weight))


def pieces(tensor: Tensor, rows: int) -> list[Tensor]:
    """The first two and the last of a loop over pieces. The others allocate as the second does."""
    starts = range(0, len(tensor), rows)
    return [tensor[start : start + rows] for start in sorted({*starts[:2], *starts[-1:]})]
