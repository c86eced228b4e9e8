"""trl_trainers.py grpo|kto|reward [TOKENS [MODEL]]: one of TRL's trainers, with LoRA."""

import json
import sys
from pathlib import Path

import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
method, tokens, model = (*sys.argv[1:], *("128", SMALL)[len(sys.argv) - 2 :])
rows = json.loads(Path("alpaca.json").read_text())
common = {"output_dir": "out", "per_device_train_batch_size": 8, "model_init_kwargs": {"dtype": "bfloat16"}}
settings = {"processing_class": AutoTokenizer.from_pretrained(SMALL), "peft_config": LoraConfig(r=16)}

if method == "grpo":
    data = [{"prompt": row["instruction"]} for row in rows]
    trainer, arguments = trl.GRPOTrainer, trl.GRPOConfig(**common, max_completion_length=int(tokens))
    settings["reward_funcs"] = lambda completions, **_: [float(at % 2) for at in range(len(completions))]
elif method == "kto":
    data = [
        {"prompt": row["instruction"], "completion": row["output"], "label": at % 2 == 0} for at, row in enumerate(rows)
    ]
    trainer, arguments = trl.KTOTrainer, trl.KTOConfig(**common)
else:
    data = [{"chosen": row["output"], "rejected": row["instruction"]} for row in rows]
    trainer, arguments = trl.RewardTrainer, trl.RewardConfig(**common)
trainer(model=model, args=arguments, train_dataset=Dataset.from_list(data), **settings).train()
