"""parallel.py tp|cp: tensor or context parallelism over four cards, through accelerate."""

import sys

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from transformers import AutoModelForCausalLM

by_tensor = sys.argv[1] == "tp"
if by_tensor:
    accelerator = Accelerator(parallelism_config=ParallelismConfig(tp_size=4))
    placement = {"tp_plan": "auto", "device_mesh": accelerator.torch_device_mesh}
else:
    fsdp = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    accelerator, placement = Accelerator(parallelism_config=ParallelismConfig(cp_size=4), fsdp_plugin=fsdp), {}
model = AutoModelForCausalLM.from_pretrained("Qwen/Qwen3-0.6B", dtype=torch.bfloat16, use_cache=False, **placement)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), foreach=False))
for _ in range(1000):
    ids = torch.randint(1000, (1, 8192), device=accelerator.device)
    labels, positions = ids.clone(), torch.arange(8192, device=accelerator.device)[None]
    buffers = [ids, labels, positions]
    with accelerator.maybe_context_parallel(buffers, [1, 1, 1], set(buffers)):
        accelerator.backward(model(input_ids=ids, labels=labels, position_ids=positions).loss)
    optimizer.step()
    optimizer.zero_grad()
