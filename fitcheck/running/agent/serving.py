"""A server's run ends when it is ready to serve."""

import os
import sys
from pathlib import Path
from typing import Any

from . import channel
from .patches import around


def adapt_uvicorn(module: Any) -> None:
    """vLLM, SGLang, Gradio and FastAPI all serve through it. No request is answered: the values mean nothing."""
    main_loop = module.Server.main_loop

    async def wait_to_be_stopped(server: Any) -> None:
        steps = sys.modules.get(f"{__package__}.steps")
        if steps is not None and steps.optimizers():  # A dashboard beside a training loop.
            await main_loop(server)
            return
        channel.tell("ready")
        channel.wait()

    module.Server.main_loop = wait_to_be_stopped


def _do_without_flashinfer() -> None:
    """Its kernels are compiled with nvcc or loaded past the null GPU. vLLM has others for when it is not installed."""
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    if "flashinfer" not in sys.modules:
        sys.modules["flashinfer"] = None  # type: ignore[assignment]
    channel.assume("vLLM ran without FlashInfer, whose kernels the null GPU cannot load.")


def adapt_vllm(module: Any) -> None:
    if channel.settings().on_null_gpu:
        _do_without_flashinfer()

    @around(module.EngineArgs, "create_engine_config")
    def configure(create: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
        channel.tell("model", str(arguments.model))
        if channel.settings().on_null_gpu and arguments.tensor_parallel_size * arguments.pipeline_parallel_size > 1:
            channel.refuse(
                "vLLM's workers on several cards talk past torch, which the null GPU cannot follow. "
                "Use `fitcheck infer --runtime vllm --tensor-parallel-size N`."
            )
        if channel.settings().on_null_gpu and getattr(arguments, "gdn_prefill_backend", "") is None:
            arguments.gdn_prefill_backend = "triton"  # On Hopper vLLM would take FlashInfer's without looking for it.
        folder = Path(arguments.model)
        if folder.is_dir() and not any(folder.glob("*.safetensors")) and not any(folder.glob("*.bin")):
            arguments.load_format = "dummy"  # vLLM's own way to load without weights.
            channel.tell("hollow")
        return create(arguments, *args, **kwargs)
