"""Models that are small enough to run for real on a CPU, one for each family."""

import json

from fitcheck.spec.model import Model

_DECODER = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 4096,
}
_ENCODER = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_VISION = _ENCODER | {"image_size": 56, "patch_size": 14}
_WINDOW = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
_MAMBA = {"mamba_d_state": 8, "use_mamba_kernels": False}

CONFIGS = {
    "llama": _DECODER,
    "qwen2": _DECODER | {"tie_word_embeddings": True},
    "qwen3": _DECODER,
    "gpt2": {"n_embd": 128, "n_layer": 2, "n_head": 4, "vocab_size": 1024, "bos_token_id": 1, "eos_token_id": 2},
    "phi3": _DECODER,
    "falcon": _ENCODER | {"vocab_size": 1024},
    "mistral": _DECODER | {"sliding_window": 32},
    "gemma2": _DECODER | _WINDOW,
    "gemma3_text": _DECODER | _WINDOW,
    "gemma4_text": _DECODER
    | _WINDOW
    | {"global_head_dim": 32, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 1024},
    "mixtral": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _DECODER | _EXPERTS | {"num_experts": 4},
    "gpt_oss": _DECODER | _WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {key: value for key, value in _DECODER.items() if key != "head_dim"}
    | _EXPERTS
    | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 32, "q_lora_rank": 48, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32},
    "mamba": {"hidden_size": 64, "state_size": 8, "num_hidden_layers": 2, "vocab_size": 1024},
    "jamba": _DECODER | _MAMBA | {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _DECODER
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "llava": {
        "text_config": _DECODER | {"model_type": "llama"},
        "vision_config": _VISION | {"model_type": "clip_vision_model"},
        "image_token_index": 1000,
        "image_seq_length": 16,
    },
    "qwen2_5_vl": {
        "text_config": _DECODER | {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
        "vision_config": {"depth": 2, "hidden_size": 64, "intermediate_size": 128, "num_heads": 2}
        | {"out_hidden_size": 128, "fullatt_block_indexes": [1]},
        "image_token_id": 1000,
        "vision_start_token_id": 1001,
    },
    "bert": _ENCODER | {"vocab_size": 1024, "architectures": ["BertForMaskedLM"]},
    "modernbert": _ENCODER | {"vocab_size": 1024, "pad_token_id": 0, "local_attention": 32},
    "t5": {"d_model": 128, "d_ff": 256, "d_kv": 32, "num_layers": 2, "num_heads": 4, "vocab_size": 1024}
    | {"decoder_start_token_id": 0},
    "whisper": {"d_model": 128, "vocab_size": 1024, "max_source_positions": 64, "pad_token_id": 0}
    | {"decoder_start_token_id": 1, "bos_token_id": 1, "eos_token_id": 2}
    | {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 2), ("ffn_dim", 256))}
    | {"encoder_attention_heads": 4, "decoder_attention_heads": 4},
    "vit": _VISION | {"image_size": 112, "architectures": ["ViTForImageClassification"]},
}


def model(model_type="llama", **changes):
    return Model(id=model_type, origin="test", config={"model_type": model_type} | CONFIGS[model_type] | changes)


def saved(folder, model_type="llama", **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model(model_type, **changes).config))
    return folder
