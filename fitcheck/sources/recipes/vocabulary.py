"""Each tool's keys that no reader takes, by exact name, from the tools' own argument classes.

tests/sources/test_recipe_vocabulary.py holds the lists to the classes of the libraries that are installed.
"""

from fitcheck.sources.recipes import reach
from fitcheck.sources.recipes.keys import NO_KEYS

_FSDP = NO_KEYS.extended(
    " ".join(
        f"{prefix}{name}"
        for prefix in ("fsdp_", "fsdp_config.", "fsdp_config.fsdp_")
        for name in """transformer_layer_cls_to_wrap state_dict_type final_state_dict_type sync_module_states
        use_orig_params limit_all_gathers backward_prefetch backward_prefetch_policy forward_prefetch
        cpu_offload_pin_memory min_num_params xla xla_fsdp_v2 xla_fsdp_grad_ckpt mixed_precision_policy""".split()  # noqa: SIM905
    ),
    [],
)

TRAINING_ARGUMENTS = _FSDP.extended(
    """output_dir overwrite_output_dir num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs
    warmup_steps warmup_ratio weight_decay adam_beta1 adam_beta2 adam_epsilon average_tokens_across_devices
    max_grad_norm tf32 neftune_noise_alpha torch_empty_cache_steps logging_dir logging_strategy logging_steps
    logging_first_step log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen include_tokens_per_second
    log_level log_level_replica disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id
    trackio_static_space_id eval_steps eval_delay prediction_loss_only eval_on_start eval_do_concat_batches
    eval_use_gather_object eval_accumulation_steps include_for_metrics include_inputs_for_metrics batch_eval_metrics
    save_only_model save_strategy save_steps save_on_each_node save_total_limit save_safetensors enable_jit_checkpoint
    push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision
    load_best_model_at_end metric_for_best_model greater_is_better ignore_data_skip
    restore_callback_states_from_checkpoint full_determinism seed data_seed accelerator_config dataloader_drop_last
    dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
    dataloader_multiprocessing_context dataloader_in_order remove_unused_columns label_names train_sampling_strategy
    group_by_length length_column_name ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
    ddp_static_graph ddp_backend ddp_timeout debug skip_memory_metrics do_train do_predict resume_from_checkpoint
    local_rank bf16_full_eval fp16_full_eval fp16_opt_level half_precision_backend sortish_sampler generation_max_length
    generation_num_beams generation_config torch_compile_backend torch_compile_mode optim_target_modules deepspeed
    gradient_checkpointing_kwargs.use_reentrant activation_checkpointing_kwargs.use_reentrant trust_remote_code
    model_revision cache_dir low_cpu_mem_usage use_rslora lora_alpha""",
    [
        (reach.OTHER_ACTIVATION, "torch_compile liger_kernel_config"),
        (reach.OTHER_LAYERS, "gradient_checkpointing_kwargs activation_checkpointing_kwargs fp8"),
        (reach.OTHER_OPTIMIZER, "optim_args"),
        (reach.MORE_ACTIVATION, "label_smoothing_factor predict_with_generate use_cache"),
        (reach.LESS_ACTIVATION, "auto_find_batch_size"),
        (reach.LESS_OF_ALL, "parallelism_config use_cpu no_cuda"),
    ],
)

TRL = TRAINING_ARGUMENTS.extended(
    # TRL's own, then those of transformers' example scripts and of the scripts that are often copied from
    # FastChat, Alpaca, LLaVA and Qwen.
    """dataset_name dataset_config dataset_train_split dataset_test_split dataset_streaming ignore_bias_buffers datasets
    streaming test_split_size chat_template_path dataset_text_field dataset_kwargs dataset_num_proc eos_token pad_token
    truncation_mode shuffle_dataset eval_packing completion_only_loss assistant_only_loss lora_task_type
    bnb_4bit_quant_storage router_aux_loss_coef beta loss_type loss_weights ld_alpha f_divergence_type
    f_alpha_divergence_coef label_smoothing discopop_tau sync_ref_model ref_model_mixup_alpha ref_model_sync_steps
    rpo_alpha max_prompt_length max_completion_length disable_dropout precompute_ref_batch_size env accelerate_config
    model_init_kwargs.revision model_init_kwargs.trust_remote_code model_init_kwargs.use_cache main_process_port

    dataset_config_name train_file validation_file test_file max_train_samples max_eval_samples overwrite_cache
    validation_split_percentage preprocessing_num_workers keep_linebreaks config_name tokenizer_name
    tokenizer_name_or_path use_fast_tokenizer token use_auth_token pad_to_max_length data_path eval_data_path data_dir
    dataset dataset_path dataset_dir dataset_use dataset_mixer dataset_mixture dataset_splits dataset_id_or_path
    train_data_path train_data eval_data lazy_preprocess padding_side chat_template template prompt_template version
    image_folder wandb_project wandb_entity wandb_run_name wandb_name max_samples lora_bias lora_weight_path""",
    [
        (reach.MORE_ACTIVATION, "use_weighting"),
        (reach.MORE_IN_LAYERS, "output_router_logits max_pixels min_pixels"),
        (reach.LESS_REFERENCE, "precompute_ref_log_probs reference_free"),
        (reach.LESS_IN_LAYERS, "model_init_kwargs.use_kernels"),
        (reach.OTHER_WEIGHT, "model_init_kwargs.quantization_config model_init_kwargs.device_map"),
        (reach.OTHER_WEIGHT, "q_lora qlora bits=16 use_4bit use_4bit_quantization use_8bit_quantization quantization"),
    ],
)

LLAMA_FACTORY = TRAINING_ARGUMENTS.extended(
    """template dataset eval_dataset dataset_dir media_dir train_on_prompt mask_history streaming buffer_size
    mix_strategy interleave_probs overwrite_cache preprocessing_batch_size preprocessing_num_workers max_samples
    eval_num_beams ignore_pad_token_for_loss val_size eval_on_each_dataset tool_format default_system enable_thinking
    preserve_thinking tokenized_path data_shared_file_system loraplus_lr_ratio loraplus_lr_embedding pissa_iter
    pissa_convert create_new_adapter pref_beta pref_ftx pref_bco_weight dpo_label_smoothing simpo_gamma ld_alpha
    use_swanlab swanlab_project swanlab_workspace swanlab_run_name swanlab_mode swanlab_api_key swanlab_logdir
    swanlab_lark_webhook_url swanlab_lark_secret disable_shuffling early_stopping_steps plot_loss
    include_effective_tokens_per_second do_sample temperature top_p top_k num_beams max_length max_new_tokens
    repetition_penalty length_penalty skip_special_tokens adapter_folder use_fast_tokenizer resize_vocab
    split_special_tokens add_tokens add_special_tokens new_special_tokens_config init_special_tokens rope_scaling
    use_reentrant_gc train_from_scratch offload_folder use_kv_cache infer_dtype infer_backend hf_hub_token ms_hub_token
    om_hub_token print_param_status image_min_pixels video_min_pixels video_fps video_maxlen audio_sampling_rate
    ray_run_name ray_storage_path ray_init_kwargs resources_per_worker placement_strategy master_addr master_port
    enable_torch_profiler profiler_output_dir profiler_wait_steps profiler_warmup_steps profiler_active_steps
    profiler_repeat profiler_record_shapes profiler_profile_memory profiler_with_stack profile_modules
    galore_target galore_rank galore_update_interval galore_scale galore_proj_type galore_layerwise apollo_target
    apollo_rank apollo_update_interval apollo_scale apollo_proj apollo_proj_type apollo_scale_type apollo_layerwise
    apollo_scale_front badam_mode badam_start_block badam_switch_mode badam_switch_interval badam_update_ratio
    badam_mask_mode badam_verbose freeze_trainable_layers freeze_trainable_modules freeze_extra_modules asft_alpha
    eaft_alpha fp8_backend fp8_enable_fsdp_float8_all_gather gradient_checkpointing freeze_multi_modal_projector
    pref_loss use_kt use_mca use_hyper_parallel use_asft_loss use_unsloth
    lora_rank lora_target lora_dropout quantization_method quantization_type double_quantization""",
    [
        (reach.LESS_IN_LAYERS, "use_unsloth_gc use_v1_kernels shift_attn mixture_of_depths"),
        (reach.MORE_IN_LAYERS, "upcast_layernorm moe_aux_loss_coef image_max_pixels video_max_pixels"),
        (reach.MORE_IN_LAYERS, "image_do_pan_and_scan crop_to_patches use_audio_in_video"),
        (reach.MORE_ACTIVATION, "upcast_lmhead_output use_dft_loss use_eaft_loss compute_accuracy"),
        (reach.LESS_OPTIMIZER, "use_adam_mini"),
        (reach.LESS_TRAINED, "use_galore use_apollo use_llama_pro freeze_language_model"),
        (reach.LESS_OF_ALL, "use_badam quantization_device_map ray_num_workers=1"),
        (reach.MORE_WEIGHT, "pissa_init"),
        (reach.OTHER_ADAPTERS, "adapter_name_or_path"),
    ],
)

AXOLOTL = _FSDP.extended(
    """strict resume_from_checkpoint auto_resume_from_checkpoints resize_token_embeddings_to_32x
    mean_resizing_embeddings shrink_embeddings reinit_weights dynamic_checkpoint dpo_label_smoothing dpo_loss_type
    dpo_loss_weights dpo_beta rl_beta rpo_alpha datasets shuffle_merged_datasets shuffle_before_merging_datasets
    dataset_prepared_path dataset_shard_num dataset_shard_idx skip_prepare_dataset num_dataset_shards_to_save
    pretraining_dataset dataset_processes dataset_num_proc dataset_exact_deduplication dataset_keep_in_memory
    dataloader_pin_memory dataloader_num_workers dataloader_prefetch_factor dataloader_drop_last accelerator_config
    remove_unused_columns push_dataset_to_hub hf_use_auth_token device world_size local_rank ddp seed ddp_timeout
    ddp_bucket_cap_mb ddp_broadcast_buffers ddp_find_unused_parameters eval_causal_lm_metrics bench_dataset bench_split
    metric_for_best_model greater_is_better loss_watchdog_threshold loss_watchdog_patience gc_steps
    torch_empty_cache_steps gc_collect_steps fp8_config fp8_enable_fsdp_float8_all_gather tf32 float32
    gradient_checkpointing_kwargs.use_reentrant excess_length_strategy min_sample_len max_prompt_len
    sample_packing_group_size sample_packing_bin_size sample_packing_sequentially sample_packing_mp_start_method
    eval_sample_packing curriculum_sampling use_pose pose_split_on_token_ids pose_max_context_len pose_num_chunks
    pretrain_multipack_buffer_size pretrain_multipack_attn pretraining_sample_concatenation streaming
    streaming_multipack_buffer_size flex_attn_compile_kwargs scaling_softmax scaling_softmax_factor
    scaling_softmax_bias chunked_cross_entropy_num_chunks eaft_alpha eaft_k tiled_mlp_num_shards
    tiled_mlp_use_original_mlp deepspeed fp32_norm_classes dp_shard_size heads_k_stride ring_attn_func special_tokens
    tokens added_tokens_overrides torch_compile_backend torch_compile_mode torch_compile_options max_steps warmup_steps
    warmup_ratio eval_steps evals_per_epoch eval_strategy evaluation_strategy eval_table_size eval_max_new_tokens
    save_steps saves_per_epoch save_strategy save_total_limit save_first_step logging_steps early_stopping_patience
    load_best_model_at_end save_only_model use_tensorboard profiler_steps profiler_steps_start
    include_tokens_per_second include_tkps neftune_noise_alpha noisy_embedding_alpha low_cpu_mem_usage chat_template
    chat_template_jinja chat_template_kwargs eot_tokens default_system_message fix_untrained_tokens
    preprocess_iterable total_num_tokens total_supervised_tokens sample_packing_eff_est axolotl_config_path
    is_falcon_derived_model is_llama_derived_model is_mistral_derived_model is_qwen_derived_model
    num_generation_samples generation_max_new_tokens generation_temperature generation_top_p generation_top_k
    generation_prompt_ratio generation_do_sample base_model_config cls_model_config tokenizer_config tokenizer_use_fast
    tokenizer_legacy tokenizer_use_mistral_common tokenizer_type processor_type processor_kwargs
    tokenizer_save_jinja_files trust_remote_code experimental_skip_move_to_device model_type type_of_model
    model_revision revision_of_model model_config_type output_dir hub_model_id hub_strategy hub_revision
    save_safetensors lora_alpha lora_alpha_pattern lora_fan_in_fan_out peft_layers_pattern peft_use_rslora
    peft_ensure_weight_tying qlora_sharded_model_loading loraplus_lr_ratio loraplus_lr_embedding merge_lora
    merge_method relora relora_prune_ratio relora_prune_method relora_cpu_offload relora_steps relora_warmup_steps
    train_on_inputs group_by_length learning_rate embedding_lr embedding_lr_scale weight_decay optim_target_modules
    torchdistx_path lr_scheduler lr_scheduler_kwargs lr_quadratic_warmup cosine_min_lr_ratio cosine_constant_lr_ratio
    lr_div_factor lr_groups adam_epsilon adam_epsilon2 adam_beta1 adam_beta2 adam_beta3 dion_lr dion_momentum
    dion_rank_fraction dion_rank_multiple_of qgalore_rank qgalore_update_proj_gap qgalore_scale qgalore_proj_type
    qgalore_proj_quant qgalore_proj_bits qgalore_proj_group_size qgalore_cos_threshold qgalore_gamma_proj
    qgalore_queue_size max_grad_norm num_epochs jagged_restart_steps jagged_restart_warmup_steps
    jagged_restart_anneal_steps use_mlflow mlflow_tracking_uri mlflow_experiment_name mlflow_run_name
    hf_mlflow_log_artifacts lisa_step_interval lisa_layers_attribute use_wandb wandb_name wandb_run_id wandb_mode
    wandb_project wandb_entity wandb_watch wandb_log_model use_comet comet_api_key comet_workspace comet_project_name
    comet_experiment_key comet_mode comet_online comet_experiment_config gradio_title gradio_share gradio_server_name
    gradio_server_port gradio_max_new_tokens gradio_temperature use_ray ray_run_name resources_per_worker
    use_otel_metrics otel_metrics_host otel_metrics_port use_trackio trackio_project_name trackio_run_name
    trackio_space_id image_resize_algorithm role_boundaries debug launcher main_process_port liger_rope
    liger_layer_norm liger_use_token_scaling liger_kernel_impl freeze_mm_modules lora_r lora_dropout
    lora_target_modules lora_target_linear lora_modules_to_save bnb_config_kwargs.bnb_4bit_quant_storage
    bnb_config_kwargs.llm_int8_has_fp16_weight embeddings_skip_upcast selective_checkpointing.save
    reward_model process_reward_model base_model_ignore_patterns max_packed_sequence_len use_swanlab swanlab_project
    swanlab_experiment_name swanlab_description swanlab_mode swanlab_workspace swanlab_log_model
    swanlab_log_completions swanlab_completion_log_interval swanlab_completion_max_buffer swanlab_api_key
    model_quantization_config gptq gptq_disable_exllama lm_eval_batch_size""",
    [
        (reach.LESS_IN_LAYERS, "tiled_mlp sdpa_varlen"),
        (reach.FUSED_LAYERS, "lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_embedding_kernel"),
        (reach.FUSED_LAYERS, "unsloth_lora_mlp unsloth_lora_qkv unsloth_lora_o unsloth_rms_norm unsloth_rope"),
        (reach.LESS_IN_LAYERS, "flash_attn_fuse_mlp flash_attn_fuse_qkv flash_attn_rms_norm flash_optimum use_kernels"),
        (reach.FUSED_LAYERS, "liger_rms_norm liger_rms_norm_gated liger_swiglu liger_glu_activation"),
        (reach.LESS_IN_LAYERS, "fused_attn_kernel flash_attn_d512 s2_attention use_scattermoe use_sonicmoe"),
        (reach.LESS_ACTIVATION, "liger_cross_entropy flash_attn_cross_entropy unsloth_cross_entropy_loss"),
        (reach.LESS_ACTIVATION, "auto_find_batch_size dpo_use_liger_kernel dpo_use_logits_to_keep"),
        (reach.LESS_ACTIVATION, "context_parallel_size=1 sequence_parallel_degree=1"),
        (reach.LESS_REFERENCE, "precompute_ref_log_probs"),
        (reach.LESS_TRAINED, "unfrozen_parameters lisa_n_layers peft_layers_to_transform"),
        (reach.LESS_TRAINED, "peft_autocast_adapter_dtype=true"),
        (reach.LESS_WEIGHT, "layer_offloading quantize_moe_experts ple_cpu_offload lora_on_cpu use_onebitllms"),
        (reach.LESS_OF_ALL, "tensor_parallel_size=1 expert_parallel_size=1 device_map max_memory gpu_memory_limit"),
        (reach.LESS_OF_ALL, "ray_num_workers=1"),
        (reach.MORE_ACTIVATION, "use_eaft dpo_use_weighting do_causal_lm_eval do_bench_eval generate_samples"),
        (reach.MORE_ACTIVATION, "eval_sequence_len"),
        (reach.MORE_IN_LAYERS, "image_size fp32_norms selective_checkpointing model_config.output_router_logits"),
        (reach.MORE_TRAINED, "qat peft_layer_replication peft_trainable_token_indices"),
        (reach.MORE_SHARDED, "dp_replicate_size=1"),
        (reach.MORE_WEIGHT, "peft_init_lora_weights=true peft.loftq_config"),
        (reach.OTHER_ADAPTERS, "lora_model_dir lora_rank_pattern"),
        (reach.OTHER_OPTIMIZER, "optim_args"),
        (reach.OTHER_WEIGHT, "bnb_config_kwargs llama4_linearized_experts"),
        (reach.OTHER_ACTIVATION, "torch_compile deepcompile"),
        (reach.OTHER_LAYERS, "fp8 gradient_checkpointing_kwargs experts_implementation dpo_padding_free"),
        (reach.OTHER_LAYERS, "gemma4_hybrid_attn_impl large_head_attention"),
    ],
)

TORCHTUNE = NO_KEYS.extended(
    """output_dir device seed shuffle epochs max_steps_per_epoch resume_from_checkpoint save_adapter_weights_only
    save_every_n_steps enable_async_checkpointing checkpointer ref_checkpointer tokenizer dataset dataset_val
    batch_size_val run_val_every_n_steps profiler metric_logger log_every_n_steps log_peak_memory_stats log_level
    lr_scheduler clip_grad_norm collate_fn dataloader cudnn_deterministic_mode model.lora_alpha optimizer.lr
    optimizer.weight_decay optimizer.betas optimizer.eps loss.beta loss.label_smoothing loss.num_output_chunks
    custom_sharded_layers data_parallel_shard_dim tensor_parallel_plan""",
    [
        (reach.LESS_GRADIENT, "optimizer_in_bwd"),
        (reach.LESS_ACTIVATION, "compile context_parallel_dim=1"),
        (reach.LESS_OPTIMIZER, "optimizer.foreach=true"),
        (reach.LESS_OF_ALL, "tensor_parallel_dim=1"),
        (reach.MORE_SHARDED, "data_parallel_replicate_dim=1"),
        (reach.MORE_TRAINED, "quantizer"),
        (reach.OTHER_ADAPTERS, "model.apply_lora_to_output"),
        (reach.OTHER_LAYERS, "ac_mode ac_option enable_fp8_training"),
    ],
)

PEFT = NO_KEYS.extended(
    """peft_type inference_mode init_lora_weights megatron_core auto_mapping peft_version qalora_group_size
    alpha_pattern lora_alpha use_rslora fan_in_fan_out revision layers_pattern runtime_config ensure_weight_tying bias
    lora_bias loftq_config eva_config corda_config astra_config lora_ga_config alora_invocation_tokens""",
    [
        (reach.LESS_TRAINED, "layers_to_transform exclude_modules"),
        (reach.OTHER_ADAPTERS, "rank_pattern use_qalora use_bdlora arrow_config kasa_config monteclora_config"),
        (reach.LESS_IN_LAYERS, "velora_config"),
        (reach.MORE_TRAINED, "layer_replication trainable_token_indices megatron_config"),
    ],
)

LAUNCHERS = _FSDP.extended(
    """compute_environment debug same_network main_training_function machine_rank main_process_ip main_process_port
    downcast_bf16 enable_cpu_affinity rdzv_backend rdzv_conf rdzv_id rdzv_endpoint tpu_env tpu_use_cluster tpu_use_sudo
    multi_gpu num_cpu_threads_per_process quiet max_restarts monitor_interval tee role log_dir redirects
    local_ranks_filter standalone node_rank master_addr master_port local_addr use_env hostfile ssh launcher
    launcher_args local_rank python force_multi bind_cores_to_rank deepspeed_hostfile deepspeed_multinode_launcher
    gradient_clipping zero3_init_flag zero3_save_16bit_model deepspeed_config_file config_file
    deepspeed_config.deepspeed_config_file deepspeed_config.zero3_init_flag deepspeed_config.zero3_save_16bit_model
    deepspeed_config.gradient_clipping deepspeed_config.deepspeed_multinode_launcher
    deepspeed_config.deepspeed_hostfile deepspeed_config.offload_optimizer_nvme_path
    deepspeed_config.offload_param_nvme_path""",
    [
        (reach.OTHER_ACTIVATION, "dynamo_backend dynamo_config.dynamo_backend"),
        (reach.OTHER_LAYERS, "fp8_config"),
        (reach.LESS_OF_ALL, "use_cpu cpu parallelism_config"),
    ],
)

DEEPSPEED = NO_KEYS.extended(
    """gradient_clipping steps_per_print zero_allow_untested_optimizer zero_force_ds_cpu_optimizer wall_clock_breakdown
    fp16 bf16 bfloat16 optimizer.params scheduler prescale_gradients gradient_predivide_factor dump_state
    memory_breakdown flops_profiler tensorboard wandb comet csv_monitor comms_logger checkpoint aio
    activation_checkpointing """
    + " ".join(
        f"zero_optimization.{name}"
        for name in """contiguous_gradients allgather_partitions allgather_bucket_size reduce_scatter
        round_robin_gradients sub_group_size offload_optimizer.pin_memory offload_param.pin_memory
        offload_optimizer.nvme_path offload_param.nvme_path offload_optimizer.buffer_count offload_param.buffer_count
        offload_param.buffer_size offload_param.max_in_cpu offload_optimizer.fast_init cpu_offload_use_pin_memory
        stage3_gather_16bit_weights_on_model_save gather_16bit_weights_on_model_save ignore_unused_parameters
        stage3_gather_fp16_weights_on_model_save memory_efficient_linear""".split()  # noqa: SIM905
    ),
    [
        (reach.MORE_GRADIENT, "communication_data_type data_types"),
        (reach.MORE_SHARDED, "zero_optimization.zero_hpz_partition_size=1 zero_optimization.mics_shard_size=-1"),
        (reach.MORE_SHARDED, "zero_optimization.offload_optimizer.ratio=1.0"),
        (reach.OTHER_WEIGHT, "zero_optimization.zero_quantized_weights zero_optimization.zero_quantized_gradients"),
        (reach.OTHER_ACTIVATION, "compile"),
        (reach.LESS_OF_ALL, "tensor_parallel"),
    ],
)
