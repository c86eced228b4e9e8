"""Runs as each Python process of the command starts. It only waits for imports, so it costs next to nothing."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...nullgpu.imports import after_import, before_import
from ...spec.errors import FitcheckError
from . import channel, crashes

# For each module of a library, the function of the agent that adapts it.
_EVERYWHERE = {
    "torch": "session.begin",
    "torch.distributed.launcher.api": "launchers.adapt_torchrun",
    "transformers.trainer": "trainer.adapt",
    "lightning.pytorch.loops.training_epoch_loop": "lightning.adapt",
    "pytorch_lightning.loops.training_epoch_loop": "lightning.adapt",
    "transformers.modeling_utils": "weights.adapt_transformers",
    "diffusers.models.modeling_utils": "weights.adapt_diffusers",
    "huggingface_hub.file_download": "hub.adapt_downloads",
    "huggingface_hub._snapshot_download": "hub.adapt_snapshots",
    "huggingface_hub.hf_api": "outputs.skip_uploads",
    "wandb": "outputs.disable_wandb",
    "mlflow": "outputs.keep_mlflow_local",
    "uvicorn.server": "serving.adapt_uvicorn",
    "vllm.engine.arg_utils": "serving.adapt_vllm",
}
_ON_THE_NULL_GPU = {
    "deepspeed.launcher.runner": "launchers.adapt_deepspeed",
    "torch.distributed.pipelining.stage": "pipeline.adapt_torch",
    "deepspeed.runtime.pipe.module": "pipeline.adapt_deepspeed",
    "transformers.generation.utils": "generation.adapt",
    "safetensors.torch": "outputs.adapt_safetensors",
}


def start() -> None:
    adapters = dict(_EVERYWHERE)
    if channel.settings().on_null_gpu:
        if os.environ.get("LOCAL_RANK", "0") not in ("0", "-1") and channel.STAGE not in os.environ:
            os._exit(0)  # Rank 0 stands for the others, whichever launcher started them.
        before_import("torch", _load_null_gpu)
        adapters |= _ON_THE_NULL_GPU
    for module, adapter in adapters.items():
        after_import(module, _adapter(adapter))
    crashes.watch()
    _keep_bytecode()


def _keep_bytecode() -> None:
    """uv installs no bytecode. What Python compiles would be thrown away with the run, and compiled again each time."""
    torch = find_spec("torch")
    if torch is not None and torch.cached and not Path(torch.cached).exists() and sys.pycache_prefix is None:
        sys.pycache_prefix = str(Path(channel.settings().cache, "bytecode"))


def _adapter(name: str) -> Callable[[Any], None]:
    def adapt(module: Any) -> None:
        own_module, _, function = name.partition(".")
        try:
            getattr(import_module(f".{own_module}", __package__), function)(module)
        except AttributeError as error:
            library = module.__name__.partition(".")[0]
            version = getattr(sys.modules[library], "__version__", "")
            channel.refuse(f"fitcheck cannot adapt {library} {version}: {error}. Try another release of it.")

    return adapt


def _load_null_gpu() -> None:
    from ...nullgpu import library

    settings = channel.settings()
    try:
        library.load(Path(settings.cache))
    except FitcheckError as error:
        channel.refuse(str(error))
    card = library.NullCard(*settings.card or ())
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        devices = max(card.devices, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        card = card._replace(devices=devices, context_bytes=card.context_bytes + settings.nccl_bytes)
    library.pose(card)
