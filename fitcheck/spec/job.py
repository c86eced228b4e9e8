"""A training job. Each option is declared here once, for every command that takes it."""

import re
from typing import Any, Literal, Self

from pydantic import model_validator

from fitcheck.spec.alloc_conf import AllocConf
from fitcheck.spec.base import Options, option
from fitcheck.spec.errors import flag
from fitcheck.spec.release import parse_release

MAX_BATCH = 1 << 16
MAX_SEQ_LEN = 1 << 24
MAX_TOKENS = 1 << 25
MAX_GPUS = 1 << 16
MOST_BATCHES_RUN = 3
"""When accumulating, every batch between the first and the last allocates alike, so one stands for all."""

Precision = Literal["bf16", "fp16", "fp32"]
Quant = Literal["none", "nf4", "fp4", "int8"]
Optimizer = Literal[
    "adamw", "adam8bit", "sgd", "sgd-momentum", "adamw-fused", "paged-adamw", "paged-adam8bit", "adafactor", "muon"
]
Task = Literal[
    "auto",
    "causal-lm",
    "image-text",
    "masked-lm",
    "seq2seq",
    "speech-seq2seq",
    "sequence-classification",
    "token-classification",
    "image-classification",
]
LORA_OPTIONS = ("lora_r", "lora_dropout", "lora_targets", "dora", "modules_to_save", "train_embeddings")

CARD, BATCH, WEIGHTS, LORA, STEP = "GPU", "Batch", "Weights", "LoRA", "Training step"
SAVERS, MEDIA, GPUS = "Kernels and memory savers", "Images", "Several GPUs"


class Job(Options):
    """One training step, on one kind of GPU. Build it with `Job.of(...)`."""

    gpu: str | None = option(None, CARD, "A key, short form or device name. Default: the local GPU, else rtx-4090.")
    vram_mib: int | None = option(None, CARD, "Override the card's capacity.", ge=1, le=1 << 24)
    alloc_conf: str = option("", CARD, "Allocator settings, as in PYTORCH_ALLOC_CONF.", max_length=1000)
    torch_version: str | None = option(
        None, CARD, "The release whose allocator and choice of attention kernel are modelled. Default: the installed."
    )

    batch_size: int = option(1, BATCH, "Sequences on each GPU, before accumulation.", ge=1, le=MAX_BATCH)
    seq_len: int = option(2048, BATCH, "Tokens in the longest sequence.", ge=1, le=MAX_SEQ_LEN)
    grad_accum: int = option(1, BATCH, "Batches for each optimizer step.", ge=1, le=1 << 16)
    padded: bool = option(False, BATCH, "Batches hold padding, so attention gets a mask.")
    mixed_padding: bool = option(False, BATCH, "Some batches hold padding and some do not: the worse kind decides.")
    packing: bool = option(False, BATCH, "Each row packs several sequences, told apart by position ids.")
    eval_batch_size: int | None = option(None, BATCH, "Also evaluate, with this batch.", ge=1, le=MAX_BATCH)
    eval_samples: int | None = option(
        None, BATCH, "With compute_metrics: samples whose logits Trainer gathers on the GPU.", ge=1, le=1 << 24
    )

    precision: Precision = option("bf16", WEIGHTS, "The dtype that the model is loaded in.")
    quant: Quant = option("none", WEIGHTS, "Quantize with bitsandbytes while loading.")
    double_quant: bool = option(False, WEIGHTS, "Quantize the 4-bit scales too.")
    qlora: bool = option(False, WEIGHTS, "Short for nf4, bf16 and checkpointing.")
    kbit_prep: Literal["peft", "trl", "axolotl", "none"] = option(
        "peft", WEIGHTS, "What is upcast around quantized weights."
    )
    dequantize: bool = option(False, WEIGHTS, "Unpack an already quantized checkpoint while loading.")
    task: Task = option("auto", WEIGHTS, "The model's head and inputs; auto reads the config.")
    trust_remote_code: bool = option(False, WEIGHTS, "Allow the model's own Python code to run.")

    lora_r: int | None = option(None, LORA, "Adapter rank. Default: 16.", ge=1, le=1 << 14)
    lora_dropout: float | None = option(None, LORA, "Adapter dropout. Default: 0.", ge=0, lt=1)
    lora_targets: str | None = option(
        None, LORA, "standard (default), minimal, full, all-linear, or a comma list such as q,v,experts."
    )
    dora: bool = option(False, LORA, "Weight-decomposed adapters.")
    modules_to_save: str | None = option(None, LORA, "Comma list of modules to copy and train whole.")
    train_embeddings: bool = option(False, LORA, "Copy and train the embeddings and the head.")
    no_lora: bool = option(False, LORA, "Full fine-tuning.")
    adapters: bool = option(False, LORA, "When generating (measure --infer): keep unmerged adapters on the model.")

    loop: Literal["plain", "trainer", "sft", "dpo"] = option("plain", STEP, "A hand-written loop, Trainer or TRL.")
    optimizer: Optimizer = option("adamw", STEP, "Under Trainer and TRL the default is theirs, adamw-fused.")
    optimizer_dtype: Precision | None = option(None, STEP, "adamw's state. Default: that of what it updates.")
    master_weights: bool | None = option(
        None, STEP, "An fp32 copy in 16-bit full fine-tuning. Default: in the plain loop only."
    )
    autocast: Literal["off", "bf16", "fp16"] = option("off", STEP, "Mixed precision, as Trainer's bf16 and fp16.")
    keep_outputs: bool = option(False, STEP, "The last outputs stay alive during the next forward.")

    grad_checkpoint: bool = option(False, SAVERS, "Recompute each layer in the backward pass.")
    checkpoint_layers: int | None = option(None, SAVERS, "Recompute only the first N layers.", ge=1, le=1 << 12)
    attn_impl: Literal["sdpa", "eager", "flash_attention_2"] = option("sdpa", SAVERS, "Attention implementation.")
    flash_attn: bool = option(False, SAVERS, "Short for --attn-impl flash_attention_2.")
    sdpa_backend: Literal["auto", "flash", "efficient", "cudnn", "math"] = option(
        "auto", SAVERS, "SDPA's kernel; auto is torch's choice on that GPU."
    )
    loss: Literal["standard", "liger", "cce", "chunked"] = option(
        "standard", SAVERS, "Liger's fused loss, Cut Cross Entropy or TRL's chunked loss."
    )
    liger_kernels: bool = option(False, SAVERS, "Liger's RMSNorm and gated-MLP kernels.")
    fused_kernels: bool = option(False, SAVERS, "State-space kernels are there (mamba-ssm, causal-conv1d, fla).")
    offload_activations: bool = option(False, SAVERS, "Keep saved activations in host RAM.")

    images: int = option(0, MEDIA, "Images in each sequence, for vision-language models.", ge=0, le=1024)
    image_size: str | None = option(None, MEDIA, "WxH in pixels. Default: the model's own, else 448x448.")
    train_vision: bool = option(False, MEDIA, "Train or adapt the vision tower too.")

    num_gpus: int = option(1, GPUS, "How many cards.", ge=1, le=MAX_GPUS)
    parallel: Literal["ddp", "fsdp", "fsdp2", "zero1", "zero2", "zero3", "device-map"] = option(
        "ddp", GPUS, "How the cards share the job."
    )
    offload: Literal["none", "optimizer", "all"] = option("none", GPUS, "What FSDP or ZeRO keeps in host RAM.")
    sharding: Literal["full", "grad-op", "hybrid"] = option("full", GPUS, "FSDP's strategy.")
    gpus_per_node: int = option(8, GPUS, "Cards in one machine.", ge=1, le=1024)
    zero_reduce_bucket: int = option(500_000_000, GPUS, "ZeRO's reduce_bucket_size.", ge=1, le=10**12)
    zero_prefetch_bucket: int = option(50_000_000, GPUS, "stage3_prefetch_bucket_size.", ge=0, le=10**12)
    zero_max_live: int = option(1_000_000_000, GPUS, "stage3_max_live_parameters.", ge=0, le=10**13)
    zero_max_reuse: int = option(1_000_000_000, GPUS, "stage3_max_reuse_distance.", ge=0, le=10**13)
    zero_persist: int = option(100_000, GPUS, "stage3_param_persistence_threshold.", ge=0, le=10**12)
    zero_overlap: bool = option(False, GPUS, "ZeRO's overlap_comm.")

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        """Shorthands and dependent defaults. An explicit option always wins."""
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        implied: dict[str, Any] = {}
        if given.get("qlora"):
            implied |= {"quant": "nf4", "grad_checkpoint": True}
        if given.get("flash_attn"):
            implied["attn_impl"] = "flash_attention_2"
        if given.get("checkpoint_layers"):
            implied["grad_checkpoint"] = True
        if given.get("parallel") == "zero3":  # DeepSpeed's own default for that stage.
            implied["zero_overlap"] = True
        if given.get("eval_samples"):
            implied["eval_batch_size"] = 8
        if not given.get("no_lora"):
            implied |= {"lora_r": 16, "lora_dropout": 0.0, "lora_targets": "standard"}
        plain = given.get("loop", "plain") == "plain"
        if not plain and "optimizer_dtype" not in given:
            implied["optimizer"] = "adamw-fused"
        job = implied | given
        sharded = job.get("parallel", "ddp") not in ("ddp", "device-map")
        job.setdefault(
            "master_weights", plain and not sharded and bool(job.get("no_lora")) and job.get("precision") != "fp32"
        )
        if job.get("optimizer", "adamw") == "adamw":
            in_16_bits = job.get("no_lora") and not job["master_weights"]
            job.setdefault("optimizer_dtype", job.get("precision", "bf16") if in_16_bits else "fp32")
        return job

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        AllocConf.parse(self.alloc_conf)
        if self.torch_version is not None:
            parse_release(self.torch_version)
        lora_option = next(
            (flag(name) for name in LORA_OPTIONS if getattr(self, name) != Job.model_fields[name].default), None
        )
        rules = [
            (
                self.no_lora and self.quant != "none",
                "--no-lora cannot train quantized weights. Drop it, or --quant and --qlora",
            ),
            (self.no_lora and lora_option, f"--no-lora contradicts {lora_option}. Drop one of them"),
            (self.double_quant and not self.four_bit, "--double-quant needs a 4-bit type. Add --quant nf4 or fp4"),
            (
                self.optimizer_dtype and self.optimizer != "adamw",
                "--optimizer-dtype is for --optimizer adamw only. Drop one of them",
            ),
            (
                self.sdpa_backend != "auto" and self.attn_impl != "sdpa",
                "--sdpa-backend needs --attn-impl sdpa. Drop one of them",
            ),
            (self.padded and self.packing, "--padded contradicts --packing. Drop one of them"),
            (
                self.keep_outputs and self.loop != "plain",
                "--keep-outputs describes a hand-written loop. Drop it, or use --loop plain",
            ),
            (
                self.checkpoint_layers and not self.grad_checkpoint,
                "--checkpoint-layers contradicts --no-grad-checkpoint. Drop one of them",
            ),
            (
                self.offload != "none" and not self.sharded,
                "--offload needs --parallel fsdp, fsdp2 or one of the ZeRO stages",
            ),
            (
                self.offload == "all" and self.parallel in ("zero1", "zero2"),
                "only zero3 offloads parameters. Use it, or --offload optimizer",
            ),
            (
                self.offload == "optimizer" and self.fsdp,
                "FSDP offloads parameters and optimizer together. Use --offload all",
            ),
            (self.sharding != "full" and not self.fsdp, "--sharding needs --parallel fsdp or fsdp2"),
            (
                self.sharding == "hybrid" and self.num_gpus % min(self.num_gpus, self.gpus_per_node),
                "--sharding hybrid needs whole nodes. Make --num-gpus a multiple of --gpus-per-node",
            ),
            (self.master_weights and self.sharded, "FSDP and ZeRO keep their own fp32 copy. Drop --master-weights"),
            (
                self.autocast == "fp16"
                and self.precision == "fp16"
                and self.no_lora
                and not (self.master_weights or self.sharded),
                "the gradient scaler of --autocast fp16 refuses fp16 weights. Load with --precision fp32",
            ),
            (
                self.image_size and not re.fullmatch(r"[1-9]\d{0,3}[xX×][1-9]\d{0,3}", self.image_size),
                "--image-size must be WxH, each below 10000, such as 448x448",
            ),
            (
                max(self.batch_size, self.eval_batch_size or 0) * self.seq_len > MAX_TOKENS,
                f"a batch of more than {MAX_TOKENS:,} tokens is past fitcheck's limit. Lower --batch-size or --seq-len",
            ),
        ]
        for broken, message in rules:
            if broken:
                raise ValueError(message + ".")
        return self

    @property
    def four_bit(self) -> bool:
        return self.quant in ("nf4", "fp4")

    @property
    def casts_optimizer_state(self) -> bool:
        """Whether adamw's state is in another dtype than what it updates."""
        updated = self.precision if self.no_lora and not self.master_weights else "fp32"
        return self.optimizer_dtype not in (None, updated)

    @property
    def fsdp(self) -> bool:
        return self.parallel in ("fsdp", "fsdp2")

    @property
    def zero_stage(self) -> int:
        return int(self.parallel[-1]) if self.parallel.startswith("zero") else 0

    @property
    def sharded(self) -> bool:
        return self.fsdp or self.zero_stage > 0

    @property
    def data_parallel(self) -> int:
        """How many cards work on batches of their own."""
        return 1 if self.parallel == "device-map" else self.num_gpus

    @property
    def image_pixels(self) -> tuple[int, int] | None:
        """Width and height."""
        if self.image_size is None:
            return None
        width, height = re.split("[xX×]", self.image_size)
        return int(width), int(height)

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len * self.grad_accum * self.data_parallel

    def summary(self) -> str:
        """The job in one line."""
        method = "full fine-tuning" if self.no_lora else "DoRA" if self.dora else "LoRA"
        if not self.no_lora:
            method += f" r={self.lora_r} [{self.lora_targets}]"
        parts = [
            method,
            self.precision if self.quant == "none" else f"{self.quant} + {self.precision}",
            f"batch {self.batch_size} × {self.seq_len}",
            self.grad_accum > 1 and f"accumulating {self.grad_accum}",
            self.optimizer,
            self.attn_impl if self.sdpa_backend == "auto" else f"sdpa {self.sdpa_backend}",
            self.grad_checkpoint and f"checkpointing {self.checkpoint_layers or ''}".strip(),
            self.loop != "plain" and f"{self.loop} loop",
            self.autocast != "off" and f"autocast {self.autocast}",
            self.loss != "standard" and f"{self.loss} loss",
            (self.num_gpus > 1 or self.sharded) and f"{self.parallel} on {self.num_gpus}",
        ]
        return ", ".join(part for part in parts if part)
