"""The real Trainer, SFTTrainer and DPOTrainer, set up for a job."""

import peft
import transformers
import trl

TRAINERS = {
    "trainer": (transformers.Trainer, transformers.TrainingArguments),
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
}


def trainer_and_settings(job, folder, **more):
    """The class, and its arguments for three steps."""
    trainer, arguments = TRAINERS[job.loop]
    return trainer, arguments(
        output_dir=folder,
        bf16=True,
        max_steps=3,
        per_device_train_batch_size=job.batch_size,
        gradient_accumulation_steps=job.grad_accum,
        gradient_checkpointing=job.grad_checkpoint,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **more,
    )


def adapters_of(job):
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    return None if job.no_lora else peft.LoraConfig(r=16, target_modules=targets, task_type="CAUSAL_LM")
