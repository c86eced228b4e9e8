"""What FSDP and FSDP2 share: the units that are sharded, and the cards that they are sharded over."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from fitcheck.spec.job import Job
from fitcheck.workload import anatomy


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The classes that the model says must not be split, else its layers."""
    names = anatomy.unsplittable_classes(model)
    if found := [module for module in model.modules() if type(module).__name__ in names]:
        return found
    stack = anatomy.layer_stack(model)
    return list(stack[1]) if stack else []


def mesh_of(job: Job, device: torch.device) -> Any:
    if job.sharding == "hybrid" and job.num_gpus > job.gpus_per_node:
        shape = (job.num_gpus // job.gpus_per_node, job.gpus_per_node)
        return init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
    return init_device_mesh(device.type, (job.num_gpus,))
