"""FSDP's CPU offload on meta. What lives on the host is a meta tensor too, on the tape's host stream."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from fitcheck.replay.tape import HOST
from fitcheck.trace.ledger import Ledger
from fitcheck.workload import anatomy
from fitcheck.workload.libraries import swap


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
    from torch.distributed.fsdp._flat_param import FlatParamHandle
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    convert, pre_unshard = Tensor.to, FlatParamHandle.pre_unshard
    shard_unit, shard_parameter = FlatParamHandle.shard, FSDPParam._init_sharded_param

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
            with swap(Tensor, "to", to):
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

    with ExitStack() as stack:
        for owner, name, value in [
            (FlatParamHandle, "shard", offload_unit),
            (FSDPParam, "_init_sharded_param", offload_parameter),
            (FlatParamHandle, "pre_unshard", copying(fetch_shard)),
            (_fsdp_param_group, "foreach_all_gather", copying(_fsdp_param_group.foreach_all_gather)),
            (_fsdp_param_group, "foreach_reduce", copying(_fsdp_param_group.foreach_reduce)),
            (_fsdp_param_group.FSDPParamGroup, "_validate_cpu_offload_params", lambda _: None),
        ]:
            stack.enter_context(swap(owner, name, value))
        yield
