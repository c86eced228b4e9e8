"""Which transformers class a config calls for, and the arguments that build it."""

import copy
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from fitcheck.spec.errors import FitcheckError, Unsupported, did_you_mean, first_line
from fitcheck.spec.job import Job
from fitcheck.spec.model import Model

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# In the order that decides when a config does not name its architecture.
_TASKS = {
    "speech-seq2seq": ("AutoModelForSpeechSeq2Seq", "SPEECH_SEQ_2_SEQ"),
    "image-text": ("AutoModelForImageTextToText", "IMAGE_TEXT_TO_TEXT"),
    "seq2seq": ("AutoModelForSeq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM"),
    "masked-lm": ("AutoModelForMaskedLM", "MASKED_LM"),
    "causal-lm": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "image-classification": ("AutoModelForImageClassification", "IMAGE_CLASSIFICATION"),
    "sequence-classification": ("AutoModelForSequenceClassification", "SEQUENCE_CLASSIFICATION"),
    "token-classification": ("AutoModelForTokenClassification", "TOKEN_CLASSIFICATION"),
}


def _class_names(task: str, model_type: str) -> tuple[str, ...]:
    names = getattr(modeling_auto, f"MODEL_FOR_{_TASKS[task][1]}_MAPPING_NAMES").get(model_type, ())
    return (names,) if isinstance(names, str) else tuple(names)


@dataclass
class Blueprint:
    model: Model
    job: Job
    use_cache: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.job.precision]

    @property
    def needs_own_code(self) -> bool:
        return self.model.config["model_type"] not in configuration_auto.CONFIG_MAPPING

    @property
    def generates_text(self) -> bool:
        return self.task in ("causal-lm", "image-text")

    @property
    def stays_on_host(self) -> bool:
        """Sharding moves the model to the GPUs piece by piece. Generation is not sharded."""
        return self.job.sharded and self.bnb_config is None and not self.use_cache

    @cached_property
    def config(self) -> Any:
        raw = copy.deepcopy(self.model.config)
        raw.pop("quantization_config", None)
        model_type = raw["model_type"]
        if self.needs_own_code and "auto_map" not in raw:
            raise Unsupported(
                f'transformers {transformers.__version__} has no model type "{model_type}".'
                f"{did_you_mean(model_type, configuration_auto.CONFIG_MAPPING.keys())} A newer transformers may."
            )
        if self.needs_own_code and not self.job.trust_remote_code:
            raise Unsupported(f"{self.model.id} needs its own Python code. If you trust it, add --trust-remote-code.")
        try:
            if self.needs_own_code:
                config = transformers.AutoConfig.from_pretrained(
                    self.model.location, trust_remote_code=True, **self.model.hub_options
                )
            else:
                config = configuration_auto.CONFIG_MAPPING[model_type].from_dict(_decode_floats(raw))
        except Exception as error:
            raise FitcheckError(f"transformers rejects the config of {self.model.id}: {first_line(error)}") from error
        for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
            for name in list(vars(part)) if part is not None else ():
                if name.endswith("layerdrop"):  # The peak is a step that drops no layer.
                    setattr(part, name, 0.0)
        for part in (config, config.get_text_config()):
            part.use_cache = self.use_cache
        if self.task == "causal-lm" and getattr(config, "is_decoder", True) is False:
            config.is_decoder = True  # An encoder's class, asked for as a language model.
        if self.task == "sequence-classification" and getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = 0  # Decoders refuse a batch without one.
        return config

    @cached_property
    def task(self) -> str:
        model_type = self.model.config["model_type"]
        if self.needs_own_code:
            return "causal-lm" if self.job.task == "auto" else self.job.task
        offered = [task for task in _TASKS if _class_names(task, model_type)]
        if self.job.task != "auto" and self.job.task not in offered:
            raise Unsupported(f"{model_type} has no {self.job.task} head. Use --task {' or '.join(offered) or 'auto'}.")
        if self.job.task != "auto":
            return self.job.task
        if not offered:
            raise Unsupported(f"{model_type} has no head that fitcheck has inputs for. Try `fitcheck profile`.")
        named = set(self.model.config.get("architectures") or ())
        return next((task for task in offered if named & set(_class_names(task, model_type))), offered[0])

    @property
    def auto_class(self) -> Any:
        return getattr(transformers, _TASKS[self.task][0])

    @property
    def arguments(self) -> dict[str, Any]:
        """For from_config and from_pretrained. Left unset, attention is SDPA wherever the model supports it."""
        return {
            "dtype": self.dtype,
            "attn_implementation": None if self.job.attn_impl == "sdpa" else self.job.attn_impl,
            "trust_remote_code": self.job.trust_remote_code and self.needs_own_code,
        }

    def build(self) -> torch.nn.Module:
        """The model without a checkpoint, on the current default device."""
        return self.auto_class.from_config(copy.deepcopy(self.config), **self.arguments)

    def finish(self, model: Any) -> None:
        """Give a model that was built without its weights the ties and the dtypes that from_pretrained would."""
        for parameter in model.parameters():  # Loading unfreezes what a class freezes, such as Whisper's positions.
            parameter.requires_grad_(parameter.is_floating_point())
        model.tie_weights()
        head = model.get_output_embeddings()
        if (
            self.model.config.get("tie_word_embeddings") is False
            and getattr(self.config, "tie_word_embeddings", False)
            and head
        ):
            # Some config classes insist on tying, and loading undoes it when the checkpoint has a head of its own.
            head.weight = torch.nn.Parameter(torch.zeros_like(head.weight))
        in_fp32 = model._get_dtype_plan(self.dtype)
        for name, parameter in model.named_parameters():
            if any(re.search(pattern, name) for pattern in in_fp32) and parameter.is_floating_point():
                parameter.data = parameter.data.float()

    @property
    def stored_in_bnb(self) -> bool:
        stored = self.model.quantization
        return bool(stored.get("load_in_4bit") or stored.get("load_in_8bit"))

    @cached_property
    def bnb_config(self) -> Any:
        """The checkpoint's own bitsandbytes settings, else the job's, else None."""
        job, stored = self.job, self.model.quantization
        if self.stored_in_bnb and not job.dequantize:
            quant = stored.get("bnb_4bit_quant_type", "fp4") if stored.get("load_in_4bit") else "int8"
            double, skip = stored.get("bnb_4bit_use_double_quant", False), stored.get("llm_int8_skip_modules")
        else:
            quant, double, skip = job.quant, job.double_quant, None
        if quant == "none":
            return None
        if quant == "int8":
            return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skip)
        return transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quant,
            bnb_4bit_use_double_quant=double,
            bnb_4bit_compute_dtype=self.dtype,
            bnb_4bit_quant_storage=self.dtype if job.sharded else torch.uint8,  # Only floats can be sharded.
            llm_int8_skip_modules=skip,
        )


def _decode_floats(value: Any) -> Any:
    """transformers writes infinities into JSON as {"__float__": "Infinity"}."""
    if isinstance(value, dict):
        if value.keys() == {"__float__"}:
            return float(value["__float__"])
        return {key: _decode_floats(item) for key, item in value.items()}
    return [_decode_floats(item) for item in value] if isinstance(value, list) else value
