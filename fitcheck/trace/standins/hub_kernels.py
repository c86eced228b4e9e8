"""Notes the layers that transformers would replace with kernels from the Hub, which cannot be traced."""

from torch import nn

from fitcheck.replay.tape import without_indices
from fitcheck.trace.meta_machine import MetaMachine
from fitcheck.workload.anatomy import plain_name
from fitcheck.workload.step import Step


def after_load(machine: MetaMachine, step: Step) -> None:
    """It does so when it loads onto a device, which TRL has it do on a single card."""
    job, facts = machine.job, machine.ledger.facts
    under_trl = job.loop_entry.under_trl and job.data_parallel == 1 and not job.sharded
    if not machine.target.on_gpu or not (facts.loaded_with_device_map or under_trl):
        return
    found = {
        without_indices(plain_name(name))
        for name, module in step.base.named_modules()
        if (_is_norm(module) and not job.liger_kernels) or (_scans(module) and not job.fused_kernels)
    }
    facts.hub_kernel_modules = sorted(found)


def _is_norm(module: nn.Module) -> bool:
    """The Hub's activation functions and rotary embedding keep what torch's do."""
    return getattr(module, "kernel_layer_name", None) in ("RMSNorm", "RMSNormGated")


def _scans(module: nn.Module) -> bool:
    """Every state-space and linear-attention layer declares a kernel for its short convolution."""
    return "causal_conv1d_fn" in vars(module).get("_kernel_funcs", ())
