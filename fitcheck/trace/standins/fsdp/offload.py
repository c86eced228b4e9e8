"""FSDP's CPU offload on meta. What lives on the host is a meta tensor too, on the tape's host stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fitcheck.replay.tape import HOST
from fitcheck.trace.ledger import Ledger
from fitcheck.workload import anatomy
from fitcheck.workload.patches import FSDP, FSDP2, current, patch, patch_all, swap


def keep_on_host(shard: Tensor, ledger: Ledger) -> None:
    """For a shard that was made on the host, as an upcast one is."""
    if entry := ledger.entry(anatomy.local(shard)):
        entry.stream = HOST


def move_to_host(shard: Tensor, ledger: Ledger) -> None:
    """For a shard that has been on the card until now."""
    local = anatomy.local(shard)
    entry = ledger.entry(local)
    if entry is not None and entry.stream != HOST:
        ledger.free(entry)
        with swap(ledger, "stream", HOST), swap(ledger, "module", entry.module):
            ledger.resize(local.untyped_storage(), entry.nbytes)
        ledger.label(local, entry.kind)


@contextmanager
def shards_in_transit(ledger: Ledger) -> Iterator[None]:
    """A shard is cut on the card, and returns there to be gathered. FSDP2 copies a gradient out once it is reduced."""
    unit, parameter = f"{FSDP}._flat_param.FlatParamHandle", f"{FSDP2}._fsdp_param.FSDPParam"
    group = f"{FSDP2}._fsdp_param_group"
    convert, pre_unshard = Tensor.to, current(f"{unit}.pre_unshard")
    shard_unit, shard_parameter = current(f"{unit}.shard"), current(f"{parameter}._init_sharded_param")

    def to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        entry = ledger.entry(tensor)
        if entry is None or not tensor.is_meta or not args or not isinstance(args[0], torch.device):
            return convert(tensor, *args, **kwargs)
        stream = HOST if args[0].type == "cpu" else ledger.stream
        if (entry.stream == HOST) == (stream == HOST):
            return tensor
        with swap(ledger, "stream", stream):
            return tensor.clone()

    def copying(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with patch("torch.Tensor.to", to):
                return function(*args, **kwargs)

        return run

    def fetch_shard(handle: Any) -> Any:
        """FSDP insists that an offloaded shard is on the CPU, so it is not told. Its cast makes the copy itself."""
        result = pre_unshard(handle)
        if not handle._uses_param_mixed_precision:
            handle.flat_param.data = handle.flat_param.data.to(handle.device)
        return result

    def offload_unit(handle: Any) -> None:
        shard_unit(handle)
        move_to_host(handle.flat_param, ledger)

    def offload_parameter(parameter: Any, *args: Any, **kwargs: Any) -> None:
        shard_parameter(parameter, *args, **kwargs)
        move_to_host(parameter.sharded_param, ledger)

    replacements = {
        f"{unit}.shard": offload_unit,
        f"{unit}.pre_unshard": copying(fetch_shard),
        f"{parameter}._init_sharded_param": offload_parameter,
        f"{group}.foreach_all_gather": copying(current(f"{group}.foreach_all_gather")),
        f"{group}.foreach_reduce": copying(current(f"{group}.foreach_reduce")),
        f"{group}.FSDPParamGroup._validate_cpu_offload_params": lambda _: None,
    }
    with patch_all(replacements):
        yield
