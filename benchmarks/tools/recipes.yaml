# The recipes of benchmarks/recipe_tools.py. Each is its tool's `common` keys and then its own; `cards` is not a key.
TRL:
  common: {dataset_name: data, dataset_text_field: output, output_dir: out, max_length: 1024, per_device_train_batch_size: 2}
  recipes:
    defaults: {model_name_or_path: qwen3}
    lora: {model_name_or_path: llama, dtype: bfloat16, use_peft: true}
    qlora: {model_name_or_path: llama, dtype: bfloat16, use_peft: true, load_in_4bit: true, lora_target_modules: all-linear}
    padded to a multiple: {model_name_or_path: smol, dtype: bfloat16, use_peft: true, max_length: 600, pad_to_multiple_of: 512, gradient_checkpointing: false}
    packing: {model_name_or_path: smol, dtype: bfloat16, use_peft: true, packing: true, per_device_train_batch_size: 4, gradient_checkpointing: false}
    dpo lora: {method: dpo, model_name_or_path: qwen3, dtype: bfloat16, use_peft: true, dataset_name: pairs, dataset_text_field: null}
    fp8 checkpoint: {model_name_or_path: qwen3-fp8, dtype: bfloat16, use_peft: true}
    moe all-linear: {model_name_or_path: qwen3-moe, dtype: bfloat16, use_peft: true, lora_target_modules: all-linear, lora_dropout: 0}
    fsdp: {cards: 4, model_name_or_path: smol, dtype: bfloat16, fsdp: full_shard auto_wrap}
    liger: {model_name_or_path: qwen3, dtype: bfloat16, use_peft: true, use_liger_kernel: true}
    dpo full: {method: dpo, model_name_or_path: smol, dtype: bfloat16, dataset_name: pairs, dataset_text_field: null}
    zero3: {cards: 8, model_name_or_path: smol, dtype: bfloat16, deepspeed: zero3.json}
    plain loss and saved head: {model_name_or_path: smol, dtype: bfloat16, use_peft: true, loss_type: nll, lora_modules_to_save: [lm_head]}
    fp16 on a t4: {gpu: t4, model_name_or_path: llama, dtype: float16, fp16: true, use_peft: true, max_length: 2048}
LLaMA-Factory:
  common: {stage: sft, do_train: true, dataset: alpaca, dataset_dir: ., template: default, output_dir: out, cutoff_len: 1024, per_device_train_batch_size: 2}
  recipes:
    lora: {model_name_or_path: qwen3, finetuning_type: lora, bf16: true}
    qlora: {model_name_or_path: llama, finetuning_type: lora, bf16: true, quantization_bit: 4}
    full: {model_name_or_path: smol, finetuning_type: full, bf16: true}
    dpo lora: {model_name_or_path: qwen3, stage: dpo, dataset: pairs, finetuning_type: lora, bf16: true, per_device_train_batch_size: 1}
    dpo full: {model_name_or_path: smol, stage: dpo, dataset: pairs, finetuning_type: full, pure_bf16: true, per_device_train_batch_size: 1}
    moe all: {model_name_or_path: qwen3-moe, finetuning_type: lora, lora_rank: 64, bf16: true}
    packing: {model_name_or_path: smol, finetuning_type: lora, bf16: true, packing: true, disable_gradient_checkpointing: true}
    fp8 checkpoint: {model_name_or_path: qwen3-fp8, finetuning_type: lora, bf16: true}
    pure bf16: {model_name_or_path: smol, finetuning_type: lora, pure_bf16: true, lora_rank: 128, gradient_accumulation_steps: 2}
    two cards and evaluation: {cards: 2, model_name_or_path: llama, finetuning_type: lora, bf16: true, val_size: 0.25, eval_strategy: epoch, per_device_eval_batch_size: 4}
Axolotl:
  common:
    datasets: [{path: data/train.json, ds_type: json, type: completion, field: output}]
    dataset_num_proc: 1
    learning_rate: 0.0002
    output_dir: out
    sequence_len: 1024
    micro_batch_size: 2
    gradient_accumulation_steps: 1
  recipes:
    lora: {base_model: qwen3, adapter: lora, lora_r: 16, lora_alpha: 32, lora_target_linear: true, gradient_checkpointing: true}
    qlora: {base_model: llama, adapter: qlora, load_in_4bit: true, lora_r: 16, lora_alpha: 32, lora_target_linear: true, gradient_checkpointing: true}
    full: {base_model: smol}
    lora with load_in_4bit: {base_model: smol, adapter: lora, load_in_4bit: true, lora_r: 8, lora_alpha: 16, lora_target_modules: [q_proj, v_proj], lora_dropout: 0.05}
    qlora, liger, no upcast:
      {base_model: qwen3, adapter: qlora, load_in_4bit: true, lora_r: 16, lora_alpha: 32, lora_target_linear: true, gradient_checkpointing: true,
       embeddings_skip_upcast: true, plugins: [axolotl.integrations.liger.LigerPlugin], liger_fused_linear_cross_entropy: true}
    packing: {base_model: smol, adapter: lora, lora_r: 16, lora_alpha: 32, lora_target_linear: true, lora_dropout: 0.05, sample_packing: true, attn_implementation: sdpa}
    dpo lora:
      {base_model: smol, rl: dpo, adapter: lora, lora_r: 16, lora_alpha: 32, lora_target_linear: true, gradient_checkpointing: true, excess_length_strategy: truncate,
       datasets: [{path: pairs/train.json, ds_type: json, split: train, type: chatml.prompt_pairs}]}
    fsdp2: {cards: 2, base_model: smol, gradient_checkpointing: true, fsdp_version: 2, fsdp_config: {auto_wrap_policy: TRANSFORMER_BASED_WRAP, transformer_layer_cls_to_wrap: LlamaDecoderLayer, reshard_after_forward: true}}
