"""peft's adapter_config.json, or a LoraConfig."""

from fitcheck.sources.recipes import common, vocabulary
from fitcheck.sources.recipes.keys import Keys, boolean, comma_list, word

MODEL_KEYS = ("base_model_name_or_path",)
_TASKS = {"seq_cls": "sequence-classification", "token_cls": "token-classification"}


def read(keys: Keys) -> None:
    keys.find(*MODEL_KEYS)
    keys.take("lora_r", "r", default=8)
    keys.take("lora_dropout", "lora_dropout", read=float, default=0.0)
    common.lora_targets(keys, "target_modules", default="minimal")
    common.lora_on_experts(keys, "target_parameters", keys.find("target_modules") is not None)
    keys.take("dora", "use_dora", read=boolean)
    keys.take("task", "task_type", read=lambda value: _TASKS.get(word(value)))
    # peft lists both names of a classification head, whichever the model has.
    listed = keys.get("modules_to_save", read=comma_list, default="").split(",")
    saved = [name for name in listed if name not in ("", "classifier", "score")]
    keys.set("modules_to_save", ",".join(saved) or None, "modules_to_save")
    keys.finish(vocabulary.PEFT)
