"""peft's adapter_config.json."""

from fitcheck.sources.recipes import common
from fitcheck.sources.recipes.keys import Keys, boolean, comma_list, word
from fitcheck.spec.recipe import RecipeReading

_TASKS = {"seq_cls": "sequence-classification", "token_cls": "token-classification"}


def read(keys: Keys, half: str) -> RecipeReading:
    common.refuse_other_methods(keys, "peft_type", keys.get("peft_type", read=word), ("lora",))
    keys.reading.model = keys.get("base_model_name_or_path", read=str)
    keys.take("lora_r", "r", default=8)
    keys.take("lora_dropout", "lora_dropout", read=float, default=0.0)
    common.lora_targets(keys, "target_modules", default="minimal")
    if keys.get("target_parameters"):
        named = keys.reading.options["lora_targets"] if keys.get("target_modules") else ""
        keys.set("lora_targets", f"{named},experts".lstrip(","), "target_parameters")
    keys.take("dora", "use_dora", read=boolean)
    keys.take("task", "task_type", read=lambda value: _TASKS.get(word(value)))
    # peft lists both names of a classification head, whichever the model has.
    saved = [
        name
        for name in keys.get("modules_to_save", read=comma_list, default="").split(",")
        if name not in ("", "classifier", "score")
    ]
    keys.set("modules_to_save", ",".join(saved) or None, "modules_to_save")
    return keys.finish(
        "inference_mode|init_lora_weights|megatron_core|auto_mapping|peft_version|qalora_group_size|alpha_pattern"
    )
