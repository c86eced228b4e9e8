"""Has Lightning validate once there have been enough steps, as it would at the end of a whole epoch."""

from typing import Any

from . import steps
from .patches import around


def adapt(module: Any) -> None:
    @around(module._TrainingEpochLoop, "_should_check_val_fx")
    def should_validate(is_due: Any, loop: Any, *args: Any, **kwargs: Any) -> bool:
        has_enough = steps.done() >= steps.wanted() and not steps.is_cut()
        return is_due(loop, *args, **kwargs) or (has_enough and loop.trainer.enable_validation)
