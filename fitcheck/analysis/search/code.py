"""The lines of Python that make a setting for which no tool has a switch."""

from fitcheck.analysis.search.trials import Changes

_EFFICIENT_ATTENTION = """\
import torch
from transformers.integrations import sdpa_attention
sdpa_attention.use_gqa_in_sdpa = lambda *args, **kwargs: False
torch.backends.cuda.enable_flash_sdp(False)
torch.backends.cuda.enable_cudnn_sdp(False)
torch.backends.cuda.enable_math_sdp(False)"""

_SOME_CHECKPOINTS = """\
# Leave a trainer's own gradient_checkpointing off: it would undo this.
from transformers import GradientCheckpointingLayer as Layer
model.gradient_checkpointing_enable({{"use_reentrant": False}})
layers = [m for m in model.get_decoder().modules() if isinstance(m, Layer)]
for layer in layers[{count}:]:
    layer.gradient_checkpointing = False"""


def code_lines(changes: Changes) -> list[str]:
    """To be run once the model is loaded, as `model`."""
    lines = []
    if changes.get("sdpa_backend") == "efficient":
        lines += _EFFICIENT_ATTENTION.splitlines()
    if count := changes.get("checkpoint_layers"):
        lines += _SOME_CHECKPOINTS.format(count=count).splitlines()
    return lines
