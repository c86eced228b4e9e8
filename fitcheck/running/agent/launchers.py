"""Makes each launcher start one process, which is told that it is rank 0 of all."""

import os
import subprocess
import sys
from typing import Any

import torch
import torch.distributed as dist

from ...nullgpu import cluster, library
from . import channel
from .patches import around, replace

_largest_world = 1


def adapt_torchrun(api: Any) -> None:
    """accelerate, TRL, Axolotl, LLaMA-Factory and ms-swift all launch through this."""
    if not channel.settings().on_null_gpu:
        return

    def launch_agent(config: Any, entrypoint: Any, args: list[Any], **_: Any) -> dict[int, Any]:
        variables = _variables(config.max_nodes * config.nproc_per_node, config.nproc_per_node)
        variables["TORCHELASTIC_RUN_ID"] = config.run_id or "none"
        if not isinstance(entrypoint, str):
            os.environ.update(variables)
            return {0: entrypoint(*args)}
        code = subprocess.call([entrypoint, *map(str, args)], env={**os.environ, **variables})
        if code:
            sys.exit(code)
        return {0: None}

    replace(api, "launch_agent", launch_agent)


def _variables(ranks: int, on_node: int) -> dict[str, str]:
    given = channel.settings().num_gpus
    if given and given != ranks:
        if ranks != min(given, _card().devices):
            channel.warn(f"The launcher starts {ranks:,} ranks; the answer is for the {given:,} of --num-gpus.")
        ranks = given
    return cluster.variables(ranks, min(ranks, on_node))


def _card() -> library.NullCard:
    return library.NullCard(*channel.settings().card or ())


def adapt_deepspeed(runner: Any) -> None:
    """Its launcher would log in to the other machines of a host file. Here it starts the script as torchrun does."""

    def main(args: Any = None) -> None:
        asked = runner.parse_args(args)
        hosts = runner.fetch_hostfile(asked.hostfile) or {}
        listed = asked.include.rpartition(":")[2].split(",") if ":" in asked.include else []
        on_node = asked.num_gpus if asked.num_gpus > 0 else len(listed) or max(hosts.values(), default=0)
        on_node = on_node or torch.cuda.device_count()
        nodes = asked.num_nodes if asked.num_nodes > 0 else len(hosts) or 1
        command = [asked.user_script, *asked.user_args]
        if not asked.no_local_rank:
            command.insert(1, "--local_rank=0")
        if asked.module:
            command.insert(0, "-m")
        if not asked.no_python:
            command.insert(0, sys.executable)
        sys.exit(subprocess.call(command, env={**os.environ, **_variables(nodes * on_node, on_node)}))

    replace(runner, "main", main)


def adapt_torch() -> None:
    import torch.multiprocessing

    @around(sys.modules["torch.multiprocessing.spawn"], "start_processes")
    def start_processes(start: Any, function: Any, args: Any = (), nprocs: int = 1, *rest: Any, **kwargs: Any) -> Any:
        return start(function, args, 1, *rest, **kwargs)

    torch.multiprocessing.start_processes = sys.modules["torch.multiprocessing.spawn"].start_processes

    @around(dist.distributed_c10d, "_new_process_group_helper")
    def new_group(make: Any, size: int, *args: Any, **kwargs: Any) -> Any:
        global _largest_world
        _largest_world = max(_largest_world, size)
        return make(size, *args, **kwargs)

    @around(torch.nn.DataParallel, "__init__")
    def data_parallel(initialize: Any, *args: Any, **kwargs: Any) -> None:
        uses_every_card()
        initialize(*args, **kwargs)


def uses_every_card() -> None:
    """A script that spreads a model over the cards by itself is not one rank of many, and must start again."""
    if channel.IMPLIED_RANK in os.environ:
        channel.tell("one process")
        os._exit(2)


def world_size() -> int:
    """Of the process group that there is, or was."""
    return max(_largest_world, dist.get_world_size() if dist.is_initialized() else 1)
