"""`estimate` against the real Trainer and TRL on several cards, which wrap the model in their own way."""

import resource

import datasets
import peft
import pytest
import tiny
import tokenizers
import torch
import transformers
import twin
from several import ALLOCATED, FULL, MODEL, RESERVED, job_options, offload
from trainers import adapters_of, trainer_and_settings

from fitcheck.measure.null import hollow_model
from fitcheck.spec.base import GIB, MIB
from fitcheck.spec.job import Job

METHODS = {
    "full": FULL | {"grad_checkpoint": True, "grad_accum": 2},
    "lora": {},
    "sft, qlora": {"loop": "sft", "qlora": True, "kbit_prep": "none"},
    "dpo, full": FULL | {"loop": "dpo"},
}
TORCHS_FSDP_DEFAULTS = {"backward_prefetch": "backward_pre", "use_orig_params": False}


class AfterWarmUp(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            torch.distributed.group.WORLD._wait_for_pending_works()  # Or NCCL may still hold DDP's first bucket.
            torch.cuda.reset_peak_memory_stats()


def deepspeed_config(job):
    zero = {
        "stage": job.zero_stage,
        "reduce_bucket_size": job.zero_reduce_bucket,
        "stage3_prefetch_bucket_size": job.zero_prefetch_bucket,
        "stage3_max_live_parameters": job.zero_max_live,
        "stage3_max_reuse_distance": job.zero_max_reuse,
        "offload_optimizer": {"device": "none" if job.offload == "none" else "cpu"},
        "offload_param": {"device": "cpu" if job.offload == "all" else "none"},
    }
    auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    return auto | {"bf16": {"enabled": "auto"}, "zero_optimization": zero}


def parallel_arguments(job):
    if job.zero_stage:
        return {"deepspeed": deepspeed_config(job)}
    if not job.fsdp:
        return {}
    config = {"version": 2} if job.parallel == "fsdp2" else {"version": 1} | TORCHS_FSDP_DEFAULTS
    return {"fsdp": True, "fsdp_config": config | {"cpu_offload": job.offload == "all"}}


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "</s>": 2, "a": 3}, unk_token="a"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def samples(job):
    ids, answer = [3] * job.seq_len, "a " * (job.seq_len - 2)
    row = (
        {"prompt": "a ", "chosen": answer, "rejected": answer}
        if job.loop == "dpo"
        else {"input_ids": ids, "labels": ids}
    )
    return datasets.Dataset.from_list([row] * 3 * job.num_gpus * job.batch_size * job.grad_accum)


def load(location, job):
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=torch.bfloat16 if job.sharded else torch.uint8,
    )
    quantization = {"quantization_config": nf4} if job.qlora else {}
    return transformers.AutoModelForCausalLM.from_pretrained(location, dtype=torch.bfloat16, **quantization)


def train(location, job, folder, changes):
    """The arguments come first, so that ZeRO-3 partitions the model as it loads."""
    trainer, settings = trainer_and_settings(job, folder, **parallel_arguments(job) | changes)
    adapters = adapters_of(job)
    extra = {} if job.loop == "trainer" else {"processing_class": tokenizer(), "peft_config": adapters}
    policy = load(location, job)
    if job.loop == "dpo":
        extra["ref_model"] = load(location, job)
    if job.loop == "trainer" and adapters:
        policy = peft.get_peft_model(policy, adapters)
    trainer(model=policy, args=settings, train_dataset=samples(job), callbacks=[AfterWarmUp()], **extra).train()


def assert_agree(options, folder, model=MODEL, allocated=ALLOCATED, reserved=RESERVED, **changes):
    """Gives how far the process's RAM grew, in bytes. `changes` are Trainer's arguments."""
    job = Job.of(autocast="bf16", **options)

    def run():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with hollow_model(model, job) as hollow:
            train(hollow.location, job, folder, changes)
        grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
        return torch.cuda.max_memory_allocated() / MIB, torch.cuda.max_memory_reserved() / MIB, grown

    predicted = twin.predicted(model, autocast="bf16", **options)
    real_allocated, real_reserved, grown = twin.on_null_gpu(run, num_gpus=job.num_gpus)
    assert predicted.peak_allocated_mib == pytest.approx(real_allocated, rel=allocated)
    assert predicted.peak_reserved_mib == pytest.approx(real_reserved, rel=reserved)
    return grown


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("parallel", ["ddp", "fsdp", "fsdp2", "zero2", "zero3"])
def test_methods(parallel, method, tmp_path):
    assert_agree(job_options(parallel, **METHODS[method]), tmp_path)


def test_trl_gives_zero3_16_bit_adapters(tmp_path):
    assert_agree(job_options("zero3", loop="sft"), tmp_path)


def test_fsdp_offload(tmp_path):
    assert_agree(job_options("fsdp", **FULL, **offload("fsdp")), tmp_path)


def test_fsdp_without_prefetching_holds_one_layer_less(tmp_path):
    """Trainer's own default is not to prefetch. No option says so, and `estimate` assumes the larger case."""
    assert_agree(job_options("fsdp", **FULL), tmp_path, allocated=0.08, reserved=0.15, fsdp_config={"version": 1})


def test_deepspeeds_fused_adam_needs_no_build(tmp_path):
    """An optimizer from DeepSpeed's config has one group of parameters, where Trainer's has two.

    DeepSpeed empties the cache before it flattens each group, so with one the unflattened weights stay reserved.
    """
    options = job_options("zero2", **FULL)
    config = deepspeed_config(Job.of(**options)) | {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    assert_agree(options, tmp_path, reserved=0.1, deepspeed=config)


@pytest.mark.parametrize("parallel", ["zero2", "zero3"])
def test_deepspeeds_cpu_adam_needs_no_build_and_its_state_is_not_paged_in(parallel, tmp_path):
    """The host's state is 16 bytes for each of this rank's 500M parameters."""
    model = tiny.model(**MODEL.config | {"hidden_size": 8192, "intermediate_size": 16_384, "vocab_size": 4096})
    assert assert_agree(job_options(parallel, num_gpus=3, **FULL, **offload(parallel)), tmp_path, model) < GIB
