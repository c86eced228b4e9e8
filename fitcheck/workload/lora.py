"""LoRA: finds the projections by role, and hands them to peft."""

import re
from typing import Any

import peft
from torch import nn

from fitcheck.spec.errors import FitcheckError, Unsupported, did_you_mean
from fitcheck.spec.job import Job
from fitcheck.spec.techniques.lora import ATTENTION, EVERY_PROJECTION, PRESETS
from fitcheck.workload import anatomy

_ATTENTION = re.compile("Attention|Attn|MLA")
_MIXER = re.compile("Mixer|Mamba|Delta|Conv|Recurrent|LSTM|Rwkv")
_ROUTER = re.compile(r"\w*router\w*|gate|\w*expert_gate")
_FUSED_QKV = r"\w*qkv\w*|query_key_value|c_attn|w_pack"
_NAMES = {
    "q": re.compile(rf"q(_[ab])?(_proj|_lin)?|wq\w*|query\w*|{_FUSED_QKV}"),
    "k": re.compile(rf"k(_proj|_lin)?|wk|key\w*|kv_\w+|{_FUSED_QKV}"),
    "v": re.compile(rf"v(_proj|_lin)?|wv|value\w*|kv_\w+|{_FUSED_QKV}"),
    "o": re.compile(r"o(_proj)?|out(_proj|_lin)?|wo|dense|c_proj|proj"),
    "gate": re.compile(r"gate(_up)?_proj|w1|wi_0"),
    "up": re.compile(r"(gate_)?up_proj|w3|wi(_1)?|fc1|c_fc|fc_in|dense_h_to_4h|lin1"),
    "down": re.compile(r"down_proj|w2|wo|fc2|c_proj|fc_out|dense_4h_to_h|lin2"),
}


def add_adapters(model: nn.Module, job: Job, notes: list[str], keeps_dropout: bool = True) -> nn.Module:
    roles = _roles(model, job)
    experts = [name for name, _ in anatomy.expert_weights(model)]
    modules, on_experts = _choose(job.lora_targets or "standard", roles, bool(experts), notes)
    if on_experts and (job.lora_dropout or job.dora):
        if not modules or "experts" in (job.lora_targets or ""):
            raise Unsupported("peft adapts fused experts only without dropout and DoRA. Drop those, or the experts.")
        notes.append("The experts get no adapters: peft allows them only without dropout and DoRA.")
        on_experts = False
    rank = job.lora_r or 16
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        lora_dropout=job.lora_dropout if keeps_dropout else 0.0,
        target_modules=modules,
        target_parameters=experts if on_experts else None,
        # As when peft maps gate_proj and up_proj onto their fused parameter.
        rank_pattern={r"experts\.gate_up_proj": 2 * rank} if on_experts else {},
        use_dora=job.dora,
        modules_to_save=_saved_modules(model, job) or None,
    )
    return peft.get_peft_model(model, config)


def _roles(model: nn.Module, job: Job) -> dict[str, str]:
    """For each linear layer: attention, mixer, mlp, or other for what lies outside the layers or routes tokens."""
    modules = dict(model.named_modules())
    head = model.get_output_embeddings()
    roles = {}
    for name, module in modules.items():
        grouped = "Grouped" in type(module).__name__  # Several matrices in one weight, which an adapter does not fit.
        if (
            not anatomy.is_linear(module)
            or grouped
            or module is head
            or (anatomy.in_tower(name) and not job.train_vision)
        ):
            continue
        parts = name.split(".")
        depth = next((index + 1 for index, part in enumerate(parts) if part.isdigit()), None)
        parents = " ".join(type(modules[".".join(parts[:end])]).__name__ for end in range((depth or 0) + 1, len(parts)))
        if _ATTENTION.search(parents) and "MLP" not in parents:
            roles[name] = "attention"
        elif depth is None or _ROUTER.fullmatch(parts[-1]) or "Router" in parents:
            roles[name] = "other"
        elif _MIXER.search(parents):
            # Fused scans read these weights directly, which would bypass an adapter; peft refuses them.
            roles[name] = "other" if parts[-1] == "out_proj" and re.search("Mixer|Mamba", parents) else "mixer"
        else:
            roles[name] = "mlp"
    return roles


def _choose(targets: str, roles: dict[str, str], has_experts: bool, notes: list[str]) -> tuple[list[str], bool]:
    """The modules to adapt, and whether the fused experts are adapted too."""

    def having(*wanted: str) -> list[str]:
        return [name for name, role in roles.items() if role in wanted]

    def called(word: str) -> list[str]:
        exact = [name for name in roles if f".{name.lower()}".endswith(f".{word}")]
        short = word.removesuffix("_proj")
        if short not in _NAMES or (exact and word != short):
            return exact
        pool = having("attention") if len(short) == 1 else having("mlp")
        return [name for name in pool if _NAMES[short].fullmatch(_leaf(name))]

    preset = targets.strip().lower()
    if PRESETS.get(preset) == EVERY_PROJECTION:
        return having("attention", "mixer", "mlp"), has_experts and preset != "linear-modules"
    if preset in PRESETS:
        named = [] if PRESETS[preset] == ATTENTION else [name for word in PRESETS[preset] for name in called(word)]
        found = named or having("attention")
        if not found:
            notes.append("The model has no attention projections, so the adapters go on its other linear layers.")
        if found := found or having("mixer") or having("mlp") or having("other"):
            return sorted(set(found)), False
        raise Unsupported("this model has no linear layer for LoRA to adapt. Use --no-lora.")
    chosen, on_experts = set(), False
    for word in filter(None, re.split(r"[,\s]+", preset)):
        fused = has_experts and (word == "experts" or word.removesuffix("_proj") in ("gate", "up", "down", "gate_up"))
        matches = called(word) or (having("mlp") if word == "experts" and not has_experts else [])
        matches = [name for name in matches if word != "experts" or "experts" in name]
        if not matches and not fused:
            leaves = sorted({_leaf(name) for name in roles})
            near = did_you_mean(word, [*leaves, *PRESETS]) or f" It has {', '.join(leaves)}."
            raise FitcheckError(f'the model has no LoRA target "{word}".{near}')
        chosen.update(matches)
        on_experts |= fused
    if not chosen and not on_experts:
        raise FitcheckError(f"--lora-targets is empty. Give one of {', '.join(PRESETS)}, or a comma list.")
    return sorted(chosen), on_experts


def _leaf(name: str) -> str:
    return name.removesuffix(".linear").rpartition(".")[2].lower()


def _saved_modules(model: Any, job: Job) -> list[str]:
    """Modules that peft copies and trains whole. A new classification head is always one."""
    names = {module: name for name, module in model.named_modules()}
    leaves = {name.rpartition(".")[2] for name in names.values()}
    wanted = [word for word in re.split(r"[,\s]+", job.modules_to_save or "") if word]
    for word in wanted:
        if not any(f".{name}".endswith(f".{word}") for name in names.values()):
            raise FitcheckError(f'--modules-to-save: the model has no module "{word}".{did_you_mean(word, leaves)}')
    if job.train_embeddings:
        wanted += [names[part] for part in (model.get_input_embeddings(), model.get_output_embeddings()) if part]
    if type(model).__name__.endswith("Classification"):
        wanted += [name for name in ("classifier", "score") if hasattr(model, name)]
    return sorted(set(wanted))
