"""The tiny models, made wide enough to fill the allocator's large segments. The null GPU touches none of the bytes."""

import tiny

from fitcheck.spec.model import Model

_FACTORS = {
    8: "hidden_size n_embd d_model out_hidden_size hidden_size_per_layer_input kv_lora_rank q_lora_rank sliding_window "
    "local_attention max_source_positions",
    11: "intermediate_size moe_intermediate_size d_ff encoder_ffn_dim decoder_ffn_dim",
    4: "num_attention_heads n_head num_heads encoder_attention_heads decoder_attention_heads linear_num_key_heads "
    "linear_num_value_heads num_key_value_heads vocab_size vocab_size_per_layer_input",
    2: "head_dim global_head_dim d_kv qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim "
    "linear_value_head_dim mrope_section num_experts num_local_experts n_routed_experts",
}
_FACTOR_OF = {name: factor for factor, names in _FACTORS.items() for name in names.split()}


def _widened(value, factor=1):
    if isinstance(value, dict):
        return {name: _widened(item, _FACTOR_OF.get(name, 1)) for name, item in value.items()}
    if isinstance(value, list):
        return [_widened(item, factor) for item in value]
    return value * factor if factor > 1 else value


def model(model_type="llama", **changes):
    """Its vocabulary is small, so that the layers set the peak and the logits do not hide them."""
    return Model(id=model_type, origin="test", config=_widened(tiny.model(model_type).config) | changes)
