"""What training, generation and a user's own step have in common. The tracer and the probe know only this."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch

from fitcheck.workload.anatomy import ParameterSize


class Step(Protocol):
    steps_to_settle: int
    """How many steps it takes until the reserved peak no longer grows."""
    notes: list[str]
    """What it had to assume."""
    base: Any
    """After `load`: the model, without what adapters or a parallel mode put around it."""
    sizes: list[ParameterSize]
    """After `load`: the parameters, as they were before any sharding."""

    def load(self) -> None:
        """Put the model on the device, and mark `loaded`."""

    def step(self) -> None:
        """Mark `step`, and then each phase as it begins."""

    def kept(self) -> Iterable[tuple[str, torch.Tensor]]:
        """What the last step left beside the weights, each with its kind: optimizer or cache."""


TRAINING_STEPS = 3
"""The optimizer's state appears in the first step, and the reserved peak settles only two steps later."""
