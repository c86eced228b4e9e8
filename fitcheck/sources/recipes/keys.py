"""Takes a recipe's keys one by one, and remembers which were taken, so that none is dropped silently."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fitcheck.sources.recipes.document import Document
from fitcheck.spec.errors import FitcheckError
from fitcheck.spec.recipe import RecipeReading

# Keys that cannot change the memory of a step: data, schedules, logging, saving and the like.
_HARMLESS = re.compile(
    r".*(output|logg?(ing|er)|wandb|swanlab|trackio|mlflow|comet|otel|tensorboard|report|hub_|_hub|dataset|dataloader|"
    r"preprocess|token(izer|s$)|template|seed|warmup|schedul|learning_rate|cosine|epoch|_steps?$|strategy$|resume|save|"
    r"weight_decay|_dir$|_path$|watchdog|overwrite|shuffle|plot|timeout|debug|revision|_port$|_ip$|rdzv|tpu_|metric).*|"
    r"lr|.*_lr_.*|lr_.*|adam_.*|(lora_)?alpha|.*_beta|beta|max_grad_norm|clip_grad_norm|tf32|strict|run_name|do_\w+|log_.*|"
    r"max_samples|remove_unused_columns|train_on_inputs|group_by_length|early_stopping.*|ddp_.*|local_rank|"
    r"trust_remote_code|low_cpu_mem_usage|model_type|processor_type|use_rslora|peft_use_rslora|.*fan_in_fan_out|"
    r"(gradient|activation)_checkpointing_kwargs|eval_sample_packing|pad_to_sequence_len|streaming|use_cache|"
    r"load_best_model_at_end|greater_is_better|disable_tqdm|(assistant|completion)_only_loss|default_system"
)
_WORDS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def boolean(value: Any) -> bool:
    return _WORDS[str(value).strip().lower()]


def whole(value: Any) -> int:
    """Also 5e8, which DeepSpeed's files and YAML both allow."""
    if isinstance(value, bool) or not float(value).is_integer() or re.fullmatch(r"\d{1,3}\.\d{3}", str(value)):
        raise ValueError
    return int(float(value))


def word(value: Any) -> str:
    return str(value).strip().lower()


def comma_list(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


class Keys:
    def __init__(self, document: Document, tool: str) -> None:
        self.document = document
        self.values = {_normal(key): value for key, value in document.values.items()}
        self.reading = RecipeReading(path=str(document.path), tool=tool)
        self.references: list[Document | Path] = []
        """Other recipes that this one points to, or holds."""
        self._taken: set[str] = set()

    def find(self, *names: str) -> tuple[str, Any] | None:
        """The first of these keys that has a value. A name may have dots, for nested keys."""
        found = []
        for name in names:
            self._taken.add(name)
            value: Any = self.values
            for part in name.split("."):
                value = (
                    {_normal(key): item for key, item in value.items()}.get(part) if isinstance(value, dict) else None
                )
            if value not in (None, "", [], "None", "null"):
                found.append((name, value))
        return found[0] if found else None

    def get(self, *names: str, read: Callable[[Any], Any] = lambda value: value, default: Any = None) -> Any:
        found = self.find(*names)
        if found is None:
            return default
        try:
            return read(found[1])
        except (ValueError, KeyError, TypeError, OverflowError):
            raise FitcheckError(
                f"{self.document.path}: {found[0]} is {str(found[1])[:60]!r}, which fitcheck cannot read. "
                "Give a plain value."
            ) from None

    def flag(self, *names: str, default: bool = False) -> bool:
        return bool(self.get(*names, read=boolean, default=default))

    def take(self, option: str, *names: str, read: Callable[[Any], Any] = whole, default: Any = None) -> Any:
        """Set an option from the first of these keys, or else to the tool's default."""
        value = self.get(*names, read=read, default=default)
        self.set(option, value, *names)
        return value

    def set(self, option: str, value: Any, *because: str) -> None:
        if value is not None:
            self.reading.options[option] = value
            self.reading.sources[option] = (self.find(*because) or ("default",))[0]

    def warn(self, text: str) -> None:
        self.reading.warnings.append(text)

    def refer(self, *names: str) -> None:
        """A key that holds another recipe, or its path, as seen from here or from a folder above the file."""
        value = self.get(*names)
        if isinstance(value, dict):
            self.references.append(Document(self.document.path, "", value))
        elif value is not None:
            places = (folder / str(value) for folder in (Path(), *self.document.path.resolve().parents))
            found = next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113 - never raises
            if found is None:
                raise FitcheckError(
                    f"{self.document.path} refers to {value}, which is not there. Run from the folder that has it."
                )
            self.references.append(found)

    def finish(self, harmless: str = "") -> RecipeReading:
        """Whatever is switched on, was not taken and is not known to be harmless gets named."""
        left = [name for name in self._untaken("", self.values) if not re.fullmatch(harmless, name)]
        if left:
            more = f" and {len(left) - 30:,} more" if len(left) > 30 else ""
            self.warn(f"Not modelled, and may change memory: {', '.join(left[:30])}{more}.")
        return self.reading

    def _untaken(self, prefix: str, values: dict[Any, Any]) -> list[str]:
        left = []
        for key, value in values.items():
            name = prefix + _normal(key)
            if isinstance(value, dict) and any(taken.startswith(f"{name}.") for taken in self._taken):
                left += self._untaken(f"{name}.", value)
            elif (
                value
                and word(value) not in ("false", "none", "no")
                and name not in self._taken
                and not _HARMLESS.fullmatch(_normal(key))
            ):
                left.append(name)
        return left


def _normal(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")
