"""Keeps what a run makes from leaving the machine, and its checkpoints from filling the disk."""

import re
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from . import channel
from .patches import around

_CHANGES_THE_HUB = re.compile(r"(create|upload|preupload|delete|update|move|merge|super_squash|sync|batch|copy)_\w+")
_LARGEST_WRITTEN_BYTES = 16 << 20
"""A file with more bytes of hollow tensors is written with holes."""


def skip_uploads(module: Any) -> None:
    def skipped(name: str) -> Any:
        def call(api: Any, *args: Any, **kwargs: Any) -> Any:
            channel.assume("Nothing was uploaded to the Hub.")
            repo_id = kwargs.get("repo_id") or (args[0] if args and name == "create_repo" else "fitcheck/skipped")
            url = f"{api.endpoint}/{repo_id}"
            result = module.RepoUrl(url) if name == "create_repo" else module.CommitInfo(f"{url}/commit/0", "", "", "0")
            if not kwargs.get("run_as_future"):
                return result
            future: Future[Any] = Future()
            future.set_result(result)
            return future

        return call

    for name in filter(_CHANGES_THE_HUB.fullmatch, list(vars(module.HfApi))):
        setattr(module.HfApi, name, skipped(name))
        setattr(module, name, getattr(module.api, name))  # The module's functions are bound to its own instance.


def disable_wandb(wandb: Any) -> None:
    """An argument would win over WANDB_MODE."""
    around(wandb, "init")(lambda start, *args, **kwargs: start(*args, **kwargs | {"mode": "disabled"}))


def keep_mlflow_local(mlflow: Any) -> None:
    """MLFLOW_TRACKING_URI names a place in the scratch folder."""
    mlflow.set_tracking_uri = lambda *_, **__: None


def _hollow_bytes(value: Any) -> int:
    import torch

    from ...nullgpu import values

    leaves = (getattr(leaf, "_local_tensor", leaf) for leaf in torch.utils._pytree.tree_leaves(value))
    tensors = (leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided)
    return sum(tensor.nbytes for tensor in tensors if values.kind_of(tensor) is values.Kind.HOLLOW)


def adapt_torch_save() -> None:
    import torch

    @around(torch, "save")
    def save(write: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        with torch.serialization.skip_data() if _hollow_bytes(obj) > _LARGEST_WRITTEN_BYTES else nullcontext():
            write(obj, f, *args, **kwargs)

    torch.serialization.save = torch.save


def adapt_safetensors(module: Any) -> None:
    from ...nullgpu import hollow

    @around(module, "save_file")
    def save_file(write: Any, tensors: dict[str, Any], filename: Any, metadata: Any = None, **kwargs: Any) -> None:
        if _hollow_bytes(tensors) <= _LARGEST_WRITTEN_BYTES:
            write(tensors, filename, metadata, **kwargs)
            return
        entries = {name: hollow.Entry(tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
        hollow.write_file(Path(filename), entries, metadata)
