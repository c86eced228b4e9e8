"""An ordinary QLoRA script, which knows nothing of fitcheck.

fitcheck run --gpu 4090 -- python examples/train_lora.py meta-llama/Llama-3.1-8B --batch-size 2
"""

import argparse
import random

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--batch-size", type=int, default=1)
options = parser.parse_args()

nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16, quantization_config=nf4)
model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))

# Made-up rows stand for a tokenized data set: most are short, and a few are long.
lengths = random.Random(0).choices([256, 512, 2048], weights=[80, 19, 1], k=1000)
rows = [torch.full((length,), 100) for length in lengths]


def collate(batch):
    ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


arguments = TrainingArguments(
    "out", per_device_train_batch_size=options.batch_size, bf16=True, gradient_checkpointing=True
)
Trainer(model, arguments, collate, train_dataset=rows).train()
model.save_pretrained("adapter")
