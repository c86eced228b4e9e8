"""A pipeline's stages differ, so each gets a process. Rank 0 starts the others as it builds its own stage.

Activations pass between them hollow. What describes those activations, in integers, goes through files.
"""

import os
import subprocess
import sys
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from ...nullgpu import collectives, values
from . import channel
from .patches import around

_messages: Counter[tuple[int, int]] = Counter()
_environment = dict(os.environ)
_folder = os.getcwd()  # noqa: PTH109


def adapt_torch(module: Any) -> None:
    @around(module._PipelineStageBase, "__init__")
    def create(initialize: Any, stage: Any, *args: Any, **kwargs: Any) -> None:
        initialize(stage, *args, **kwargs)
        _join(dist.get_process_group_ranks(stage.group or dist.group.WORLD))


def adapt_deepspeed(module: Any) -> None:
    @around(module.PipelineModule, "_partition_layers")
    def partition(run: Any, pipeline: Any, *args: Any, **kwargs: Any) -> None:
        _join(pipeline._grid.pp_group)
        run(pipeline, *args, **kwargs)


def _join(ranks: list[int]) -> None:
    if collectives.post is not None:
        return
    collectives.post = collectives.Post(_send, _receive)
    if channel.STAGE in os.environ:
        return
    channel.tell("stages", count=len(ranks))
    on_node = int(_environment.get("LOCAL_WORLD_SIZE", 1))
    for rank in ranks[1:]:
        variables = {channel.STAGE: "1", "RANK": str(rank), "LOCAL_RANK": str(rank % on_node)}
        arguments = [f"--local_rank={rank % on_node}" if word == "--local_rank=0" else word for word in sys.orig_argv]
        subprocess.Popen([sys.executable, *arguments[1:]], env=_environment | variables, cwd=_folder)


def _next_file(sender: int, receiver: int) -> Any:
    _messages[sender, receiver] += 1
    return channel.folder() / f"message-{sender}-{receiver}-{_messages[sender, receiver]}"


def _send(tensor: torch.Tensor, receiver: int) -> None:
    path = _next_file(dist.get_rank(), receiver)
    path.with_suffix(".draft").write_bytes(values.value_of(tensor).contiguous().numpy().tobytes())
    path.with_suffix(".draft").rename(path)


def _receive(tensor: torch.Tensor, sender: int) -> torch.Tensor:
    path = _next_file(sender, dist.get_rank())
    channel.wait(until=path.exists)
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=tensor.dtype).view(tensor.shape)
