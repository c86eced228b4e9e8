"""QLoRA with Unsloth and TRL's SFTTrainer."""

from unsloth import FastLanguageModel  # isort: skip - it patches the libraries that follow

from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

model, tokenizer = FastLanguageModel.from_pretrained(
    "HuggingFaceTB/SmolLM2-135M-Instruct", max_seq_length=1024, load_in_4bit=True, use_exact_model_name=True
)
model = FastLanguageModel.get_peft_model(model, r=16, use_gradient_checkpointing="unsloth")
data = load_dataset("json", data_files="alpaca.json", split="train")
arguments = SFTConfig("out", per_device_train_batch_size=4, dataset_text_field="output", dataset_num_proc=1)
SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
