"""Every name of another library that a trace or a measurement replaces, and the one way to replace it.

Patches hold for the whole process, so they are only applied under the lock of `libraries.quiet`.
"""

import pkgutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

from fitcheck.spec.errors import Unsupported

FSDP = "torch.distributed.fsdp"
FSDP2 = "torch.distributed.fsdp._fully_shard"
ANY_MODEL = "transformers.models.*"
"""Stands for the Python module that defines a model, which the caller names."""

TARGETS = {
    "sys": "argv excepthook",
    "torch": "as_tensor clear_autocast_cache compile get_autocast_dtype is_autocast_enabled set_autocast_enabled "
    "split stack tensor",
    "torch.Tensor": "data_ptr record_stream to",
    "torch.UntypedStorage": "resize_",
    "torch.accelerator": "current_stream is_available",
    "torch.autocast": "__init__",
    "torch.autograd": "backward",
    "torch.cuda": "_initialized empty_cache is_available set_device synchronize",
    "torch.distributions.Distribution": "_validate_args",
    "torch.nn.Module": "_call_impl",
    "torch.nn.functional": "linear scaled_dot_product_attention",
    "torch.optim.optimizer": "_get_foreach_kernels_supported_devices _get_fused_kernels_supported_devices",
    "torch.utils._foreach_utils": "_get_foreach_kernels_supported_devices _get_fused_kernels_supported_devices",
    "torch.utils.checkpoint": "_infer_device_type",
    "torch.distributed": "all_gather_into_tensor reduce_scatter_tensor",
    "torch.distributed._functional_collectives": "_maybe_wrap_tensor",
    f"{FSDP}._flat_param": "_same_storage",
    f"{FSDP}._flat_param.FlatParamHandle": "pre_unshard shard",
    f"{FSDP}._init_utils": "_get_device_from_device_id _move_module_to_device _need_to_materialize_module",
    f"{FSDP}._runtime_utils": "_catch_all_reshard",
    f"{FSDP2}._fsdp_init": "_move_states_to_device",
    f"{FSDP2}._fsdp_param": "_chunk_with_empty",
    f"{FSDP2}._fsdp_param.FSDPParam": "_init_sharded_param",
    f"{FSDP2}._fsdp_param_group": "foreach_all_gather foreach_reduce",
    f"{FSDP2}._fsdp_param_group.FSDPParamGroup": "_validate_cpu_offload_params _validate_no_meta_params",
    "transformers.PreTrainedModel": "_check_and_adjust_attn_implementation",
    "transformers.integrations.flash_attention": "_flash_attention_forward",
    "transformers.integrations.sdpa_attention": "use_gqa_in_sdpa",
    # A star admits the state-space functions, which are found by their decorator and not by name.
    ANY_MODEL: "_flash_attention_forward apply_rotary_pos_emb maybe_autocast *",
    "accelerate.utils.modeling": "get_max_memory",
    "bitsandbytes.functional": "fill get_paged is_on_gpu name2qmap",
    "bitsandbytes.functional.GlobalPageManager": "_instance",
    "bitsandbytes.nn.Params4bit": "__deepcopy__",
}
"""For each owner, the names that it must have."""

ADDITIONS = {
    "torch": "meta",  # The module of a device, as torch.cuda is.
    "torch.distributed": "all_gather_single reduce_scatter_single",  # Newer torch's names for its two collectives.
    ANY_MODEL: "range",  # It hides the built-in.
}
"""For each owner, the names that it need not have."""

_ABSENT = object()


def patch(name: str, value: Any, module: Any = None) -> AbstractContextManager[None]:
    """Replace a name of the table, such as `torch.cuda.is_available`, for a while. `module` is for ANY_MODEL."""
    owner, attribute = _find(name, module)
    return _replacing(owner, attribute, value)


@contextmanager
def patch_all(values: dict[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(patch(name, value))
        yield


def current(name: str) -> Any:
    """What a name of the table is now, for a replacement that calls it."""
    return getattr(*_find(name, None))


def swap(owner: object, name: str, value: Any) -> AbstractContextManager[None]:
    """Replace an attribute of one of fitcheck's own objects for a while."""
    if not type(owner).__module__.startswith("fitcheck.") or not hasattr(owner, name):
        raise AttributeError(f"{name} is no attribute of fitcheck's own. A foreign name belongs in the patch table.")
    return _replacing(owner, name, value)


def moved(library: str, what: str) -> Unsupported:
    """The error for a library that no longer has what fitcheck builds on."""
    version = sys.modules[library].__version__
    return Unsupported(
        f"{library} {version} has no {what}, which fitcheck relies on. "
        f"Upgrade fitcheck, install an older {library}, or use `fitcheck run`."
    )


def _find(name: str, module: Any) -> tuple[Any, str]:
    path, _, attribute = name.rpartition(".")
    listed = TARGETS.get(path, "").split()
    may_be_absent = attribute in ADDITIONS.get(path, "").split()
    if not (may_be_absent or attribute in listed or "*" in listed):
        raise KeyError(f"{name} is not in the patch table.")
    owner = module if path == ANY_MODEL else _owner(path)
    if not may_be_absent and not hasattr(owner, attribute):
        raise moved(name.partition(".")[0], f"{module.__name__ if module else path}.{attribute}")
    return owner, attribute


@cache
def _owner(path: str) -> Any:
    library = path.partition(".")[0]
    __import__(library)
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        raise moved(library, path) from None


@contextmanager
def _replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:  # It was inherited, or is an addition.
            delattr(owner, name)
        else:
            setattr(owner, name, before)
