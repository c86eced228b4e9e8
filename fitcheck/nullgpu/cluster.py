"""One process as rank 0 of a cluster that is not there. torch's real NCCL backend runs, and waits for nobody."""

import inspect
import os
from functools import wraps
from typing import Any


def variables(ranks: int, ranks_on_node: int) -> dict[str, str]:
    """What torchrun gives its first process."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), "0"),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        "LOCAL_WORLD_SIZE": str(ranks_on_node),
        "GROUP_WORLD_SIZE": str(max(1, ranks // ranks_on_node)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
    }


def install() -> None:
    import torch.distributed as dist
    from torch.distributed import distributed_c10d

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"  # Its watchdog would take a slow host for a hung rank.
    os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(1 << 30)  # Past this many, torch would wait for a second root.
    dist.init_process_group = distributed_c10d.init_process_group = _without_rendezvous(dist.init_process_group)
    distributed_c10d._new_process_group_helper = _without_gloo(distributed_c10d._new_process_group_helper)


def _without_rendezvous(initialize: Any) -> Any:
    """A store in this process takes the place of the one that the ranks would meet at."""

    @wraps(initialize)
    def alone(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(initialize).bind(*args, **kwargs).arguments
        for name, variable in (("rank", "RANK"), ("world_size", "WORLD_SIZE")):
            if given.get(name) in (None, -1):
                if variable not in os.environ:
                    return initialize(*args, **kwargs)  # torch says what is missing.
                given[name] = int(os.environ[variable])
        from .store import store_for

        return initialize(**given | {"init_method": None, "store": store_for(given["rank"])})

    return alone


def _without_gloo(make_group: Any) -> Any:
    """gloo would wait for its peers to connect, so torch's fake backend carries what is sent between CPUs."""

    @wraps(make_group)
    def alone(size: int, rank: int, members: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        if size > 1 and backend == "undefined":
            backend = "cpu:gloo,cuda:nccl"
        if size > 1 and "gloo" in backend:
            import torch.testing._internal.distributed.fake_pg  # Which registers the backend

            backend = torch.distributed.Backend(backend.replace("gloo", "fake"))
        return make_group(size, rank, members, backend, *args, **kwargs)

    return alone
