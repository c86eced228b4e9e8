"""fitcheck's loops against the real Trainer, SFTTrainer and DPOTrainer, with accumulation and evaluation."""

import gc

import pytest
import tiny
from support import predicted_on_cpu

from fitcheck.measure.probes import CpuProbe
from fitcheck.spec.base import MIB

pytest.importorskip("trl")
import datasets
import peft
import tokenizers
import transformers
import trl

LENGTH, BATCH, ACCUMULATE, EVAL_BATCH, EVAL_SAMPLES = 128, 2, 4, 4, 24
MODEL = tiny.model(vocab_size=2048)


class Peaks(transformers.TrainerCallback):
    """Of the last step, and of the evaluation after it."""

    def __init__(self, probe):
        self.probe = probe

    def on_step_begin(self, *_, **__):
        gc.collect()
        self.probe.read()

    def on_step_end(self, *_, **__):
        self.train = self.probe.read().peak_allocated / MIB

    def on_evaluate(self, *_, **__):
        self.eval = self.probe.read().peak_allocated / MIB


def tokenizer():
    words = {"<pad>": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="a"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def build(loop, lora, folder, **extra):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**MODEL.config))
    model.config.use_cache = False
    if loop == "dpo" and not lora:
        extra["ref_model"] = transformers.AutoModelForCausalLM.from_config(model.config)
    if lora:
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets, task_type="CAUSAL_LM"))
    common = {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "max_steps": 2,
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": EVAL_BATCH,
        "gradient_accumulation_steps": ACCUMULATE,
        "gradient_checkpointing": False,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    ids = [3] * LENGTH
    trainer, arguments, row = {
        "trainer": (
            transformers.Trainer,
            transformers.TrainingArguments,
            {"input_ids": ids, "labels": ids, "attention_mask": [1] * LENGTH},
        ),
        "sft": (trl.SFTTrainer, trl.SFTConfig, {"input_ids": ids}),
        "dpo": (
            trl.DPOTrainer,
            trl.DPOConfig,
            {"prompt": "a ", "chosen": "a " * (LENGTH - 2), "rejected": "b " * (LENGTH - 2)},
        ),
    }[loop]
    data = datasets.Dataset.from_list([row] * EVAL_SAMPLES)
    extra |= {} if loop == "trainer" else {"processing_class": tokenizer()}
    return trainer(model=model, args=arguments(**common), train_dataset=data, eval_dataset=data, **extra)


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize(("loop", "metrics"), [("trainer", False), ("trainer", True), ("sft", False), ("dpo", False)])
def test_peaks_agree(loop, metrics, lora, tmp_path):
    probe = CpuProbe()
    peaks = Peaks(probe)
    with probe.watching():
        build(loop, lora, tmp_path, callbacks=[peaks], compute_metrics=(lambda _: {}) if metrics else None).train()
    predicted = predicted_on_cpu(
        MODEL,
        loop=loop,
        no_lora=not lora,
        seq_len=LENGTH,
        batch_size=BATCH,
        grad_accum=ACCUMULATE,
        eval_batch_size=EVAL_BATCH,
        eval_samples=EVAL_SAMPLES if metrics else None,
    )
    training = max(predicted.peak_forward_mib, predicted.peak_backward_mib, predicted.peak_optimizer_mib)
    assert (training, predicted.peak_eval_mib) == pytest.approx((peaks.train, peaks.eval), rel=0.02)
