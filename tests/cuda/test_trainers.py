"""`estimate`'s loops against the real Trainer, SFTTrainer and DPOTrainer on the null GPU."""

from functools import partial

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import twin
import wide
from trainers import TRAINERS, adapters_of, trainer_and_settings

from fitcheck.measure.null import hollow_model
from fitcheck.spec.base import MIB
from fitcheck.spec.job import Job

MODEL = wide.model(vocab_size=16_000)
STEP = {"batch_size": 2, "seq_len": 1024, "grad_accum": 2, "autocast": "bf16"}
METHODS = {
    "lora": {},
    "lora, checkpointing": {"grad_checkpoint": True},
    "qlora": {"qlora": True},
    "full": {"no_lora": True},
    "full in fp32, checkpointing": {"no_lora": True, "precision": "fp32", "grad_checkpoint": True},
}


class AfterWarmUp(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            torch.cuda.reset_peak_memory_stats()


def tokenizer():
    words = {"<pad>": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="a"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def samples(job):
    ids, words = [3] * job.seq_len, job.seq_len - 2
    row = {
        "trainer": {"input_ids": ids, "labels": ids, "attention_mask": [1] * job.seq_len},
        "sft": {"input_ids": ids},
        "dpo": {"prompt": "a ", "chosen": "a " * words, "rejected": "b " * words},
    }[job.loop]
    return datasets.Dataset.from_list([row] * 3 * job.batch_size * job.grad_accum)


def load(location, job):
    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}[job.precision]
    from_pretrained = partial(transformers.AutoModelForCausalLM.from_pretrained, location, dtype=dtype)
    if not job.qlora:
        return from_pretrained().cuda()
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    return from_pretrained(quantization_config=nf4, device_map={"": 0})


def train(job, folder):
    """Three real steps. Gives the allocated and reserved peaks in MiB."""
    adapters = adapters_of(job)
    extra = {} if job.loop == "trainer" else {"processing_class": tokenizer(), "peft_config": adapters}
    with hollow_model(MODEL, job) as hollow:
        model = load(hollow.location, job)
        if job.loop == "dpo" and job.no_lora:
            extra["ref_model"] = load(hollow.location, job)
    if job.loop == "trainer" and job.qlora:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    if job.loop == "trainer" and adapters:
        model = peft.get_peft_model(model, adapters)
    trainer, settings = trainer_and_settings(job, folder)
    trainer(model=model, args=settings, train_dataset=samples(job), callbacks=[AfterWarmUp()], **extra).train()
    return torch.cuda.max_memory_allocated() / MIB, torch.cuda.max_memory_reserved() / MIB


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("loop", TRAINERS)
def test_peaks_agree(loop, method, tmp_path):
    options = STEP | METHODS[method] | {"loop": loop}
    if method == "qlora" and loop != "trainer":
        options["kbit_prep"] = "none"  # TRL upcasts nothing.
    predicted = twin.predicted(MODEL, **options)
    allocated, reserved = twin.on_null_gpu(lambda: train(Job.of(**options), tmp_path))
    assert predicted.peak_allocated_mib == pytest.approx(allocated, rel=0.005)
    assert predicted.peak_reserved_mib == pytest.approx(reserved, rel=0.03)
