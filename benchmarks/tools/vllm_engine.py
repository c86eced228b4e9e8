"""Starts vLLM's engine as `vllm serve` does, in one process and with no HTTP server, and prints what it set up.

python vllm_engine.py --model FOLDER [vLLM's options]
"""

import json
import os

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"

import triton
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.llm_engine import LLMEngine

# These two take most of a start-up and none of the card's memory: no kernel runs on the null GPU, so vLLM's own
# Triton kernels need not be compiled, and the model's class can be inspected without a second Python.
triton.JITFunction._do_compile = lambda *args, **kwargs: None
registry._run_in_subprocess = lambda inspect: inspect()

arguments = EngineArgs.from_cli_args(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args())
engine = LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)
cache = engine.vllm_config.cache_config
runner = engine.model_executor.driver_worker.model_runner
figures = {
    "vllm": vllm.__version__,
    "weight_mib": round(runner.model_memory_usage / 2**20),
    "blocks": cache.num_gpu_blocks,
    "block_tokens": cache.block_size,
    "kv_cache_tokens": cache.kv_cache_size_tokens,
    "max_concurrency": cache.kv_cache_max_concurrency,
}
print("FIGURES", json.dumps(figures), flush=True)
