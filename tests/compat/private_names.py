"""What we rely on in other libraries beyond their documented interfaces. A new use adds a row here.

A row is `module:path`, with the parameters that we pass or that our override takes. For an attribute that only an
instance has, the row begins with its name in a fixture of test_private_names.py in place of a module.
"""

NAMES = {
    "compat/base_model.py": [
        "transformers:PreTrainedModel._supports_sdpa",
        "transformers:PreTrainedModel._supports_flash_attn",
        "transformers:PreTrainedModel._skip_keys_device_placement",
        "llama:_no_split_modules.update",
        "llama:_keys_to_ignore_on_load_unexpected.update",
        "transformers:PreTrainedModel._get_resized_lm_head(old_lm_head, new_num_tokens, mean_resizing)",
        "llama:_tied_weights_keys",
        "llama:_loss_function",
    ],
    "compat/checkpointing.py": ["llama:model._gradient_checkpointing_func"],
    "compat/config.py": ["llama:config._attn_implementation"],
    "compat/gguf.py": [
        "gguf:GGUFReader._get_field_parts(self, orig_offs, raw_type)",
    ],
    "compat/loader.py": [
        "transformers:PreTrainedModel._load_pretrained_model(model, state_dict, load_config, expected_keys)",
        "transformers.integrations.accelerate:_get_device_map(model, device_map, max_memory, hf_quantizer)",
        "transformers.utils.hub:cached_files(_raise_exceptions_for_missing_entries)",
        "transformers.utils.loading_report:LoadStateDictInfo(missing_keys, conversion_errors, skipped_pp_keys)",
        "transformers.modeling_utils:LoadStateDictConfig(download_kwargs, weight_mapping, hf_quantizer, disable_mmap)",
        "transformers:PreTrainedConfig._decode_special_floats(obj)",
        "llama:_weight_conversions",
        "llama:_keys_to_ignore_on_load_missing",
        "llama:_keys_to_ignore_on_load_unexpected",
        "llama:_hf_peft_config_loaded",
        "llama:lm_head.weight._is_hf_initialized",
    ],
    "compat/dispatch.py": ["offloaded:_hf_hook", "offloaded:_old_forward"],
    "compat/distributed.py": [
        "llama:_tp_plan",
        "llama:_ep_plan",
        "llama:_fsdp_plan",
        "llama:_keys_to_ignore_on_load_unexpected.add",
        "llama:_modules",
        "torch.distributed.tensor:DTensor._local_tensor",
        "transformers:PreTrainedModel._device_mesh",
        "torch.distributed:ProcessGroup.shutdown",
        "llama:lm_head._parameters",
    ],
    "compat/peft.py": [
        "peft.tuners.tuners_utils:BaseTuner.inject_adapter(self, model, adapter_name)",
        "peft.tuners.tuners_utils:BaseTuner._check_target_module_compatiblity(self, peft_config, model, target_name)",
        "peft.tuners.tuners_utils:BaseTunerLayer.adapter_layer_names",
        "peft.utils.other:AuxiliaryTrainingWrapper.adapter_layer_names",
        "peft.utils.transformers_weight_conversion:convert_peft_adapter_state_dict_for_transformers(adapter_state_dict)",
        "peft.peft_model:set_peft_model_state_dict(model, adapter_name, ignore_mismatched_sizes)",
        "peft:LoraConfig._register_custom_module",
        "peft.tuners.tuners_utils:check_target_module_exists(config, key)",
        "peft:PeftModel.__getattr__(self, name)",
        "peft.tuners.lora:ParamWrapper._activate_lora(self, active_adapters)",
        "llama:lm_head._parameters",
        "torch.autograd:_unsafe_preserve_version_counter(tensors)",
        "peft.tuners.lora:ParamWrapper(base_layer, adapter_name, parameter_name, config)",
    ],
    "compat/bitsandbytes.py": [
        "four_bit:support_avx512bf16_for_cpu",
        "bitsandbytes.nn:Params4bit",
        "torch:_C.DisableTorchFunctionSubclass",
        "bitsandbytes.cextension:lib._lib.cdequantize_blockwise_cpu_nf4_fp32",
        "bitsandbytes.cextension:lib._lib.cdequantize_blockwise_cpu_fp4_bf16",
    ],
    "compat/architectures.py": [
        "transformers.processing_utils:transformers_module",
        "transformers.models.auto.modeling_auto:MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    ],
    "compat/generation.py": [
        "transformers:GenerationMixin._prepare_generation_config(generation_config)",
        "transformers:GenerationConfig._get_default_generation_params",
        "transformers:GenerationMixin._get_logits_processor(generation_config, input_ids_seq_length, "
        "encoder_input_ids, prefix_allowed_tokens_fn, logits_processor, device, model_kwargs, negative_prompt_ids, "
        "negative_prompt_attention_mask)",
        "transformers:GenerationMixin._get_stopping_criteria(generation_config, stopping_criteria, tokenizer)",
        "sampling:generation_config._pad_token_tensor",
        "sampling:generation_config._eos_token_tensor",
        "callers_cache:_is_user_defined",
    ],
    "compat/peft_experts.py": [
        "peft.tuners.lora:ParamWrapper._check_forward_args(self, x)",
        "peft.tuners.lora:ParamWrapper.get_param(self)",
        "peft.tuners.tuners_utils:check_adapters_to_merge(module, adapter_names)",
    ],
    "compat/quantisers.py": [
        "llama:_weight_conversions",
        "transformers.integrations.bitsandbytes:Bnb4bitDeserialize",
        "transformers.integrations.bitsandbytes:Bnb8bitDeserialize",
    ],
    "compat/peft_layers.py": [
        "lora:_active_adapter",
        "lora:_modules",
        "lora:_disable_adapters",
        "lora:merged_adapters",
        "lora:scaling",
        "lora:lora_variant",
        "lora:lora_dropout",
        "peft.tuners.lora.layer:Linear",
        "stack_lora:_did_swap_in_out_features",
    ],
    "compat/layer_names.py": ["accelerate.utils.dataclasses:get_module_class_from_name(module, name)"],
    "compat/tokenizers.py": [
        "transformers.utils.hub:cached_files(_raise_exceptions_for_gated_repo, _raise_exceptions_for_missing_entries)",
        "transformers.utils.hub:cached_files(_raise_exceptions_for_connection_errors)",
        "transformers.models.auto.tokenization_auto:REGISTERED_TOKENIZER_CLASSES",
        "transformers:Pipeline._load_video_processor",
    ],
    "compat/ray_start.py": [
        "ray._private.node:Node.start_api_server",
        "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
        "ray.serve._private.replica:add_port_to_grpc_server(server, address)",
    ],
    "compat/torch_compile.py": ["torch.library:custom_op(mutates_args, tags)", "torch:Tag.cudagraph_unsafe"],
    "compat/torch_cuda.py": ["torch.cuda.memory:_cuda_endAllocateToPool", "torch.cuda.memory:_cuda_releasePool"],
    "compat/torch_modules.py": [
        "llama:_forward_hooks",
        "llama:_forward_pre_hooks",
        "llama:_backward_hooks",
        "llama:_backward_pre_hooks",
        "llama:_modules",
        "llama:_parameters",
        "llama:_buffers",
        "llama:_compiled_call_impl",
        "llama:lm_head.weight._version",
        "torch.nn.modules.module:_global_forward_hooks",
        "torch.utils.hooks:RemovableHandle.next_id",
        "torch.nn.modules.module:_global_forward_pre_hooks",
        "compiled:_torchdynamo_orig_callable",
        "offloaded:_hf_hook",
    ],
    "compat/torch_ops.py": [
        "torch:_assert_async",
        "torch.utils._python_dispatch:TorchDispatchMode",
        "torch:ops.aten._unsafe_view.default._schema",
        "torch._ops:OpOverload",
        "torch:_C._is_fwd_grad_enabled",
        "torch:_C._are_functorch_transforms_active",
    ],
    "compat/triton_cache.py": [
        "triton.runtime.cache:triton_key",
        "triton.backends.nvidia.driver:CudaLauncher(src, metadata)",
    ],
    "compat/fla.py": [
        "autotuner:early_config_prune",
        "triton.runtime:Config.all_kwargs",
        "triton.runtime:Heuristics(fn)",
    ],
    "core/generation.py": [
        "transformers:GenerationMixin._prepare_generated_length(generation_config, input_ids_length, inputs_tensor)",
        "transformers:GenerationMixin._prefill(is_first_iteration)",
        "transformers:GenerationMixin._get_candidate_generator(logits_processor, assistant_tokenizer)",
        "transformers:GenerationMixin.prepare_inputs_for_generation(next_sequence_length, is_first_iteration)",
    ],
}

# torch's private operators, with the arguments that compat/torch_ops.py passes by position, then those by name.
OPERATORS = {
    "_flash_attention_forward": (
        "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask",
        "scale window_size_left window_size_right",
    ),
    "_scaled_mm": ("self mat2 scale_a scale_b", "out_dtype use_fast_accum"),
    "_scaled_dot_product_cudnn_attention": (
        "query key value attn_bias compute_log_sumexp dropout_p is_causal",
        "scale",
    ),
}

# Only some of the supported versions have these, so each has a test of its own.
IN_SOME_VERSIONS = ["_mask_length", "_last_ids_length"]
# Keys of from_pretrained's options, which loading/test_gguf.py passes through the Auto classes.
OPTIONS = ["_adapter_model_path", "_commit_hash", "_from_auto", "_from_pipeline"]

# Private methods of other libraries that one of our classes overrides, with their first parameters in order.
OVERRIDES = [
    "transformers:PreTrainedModel._init_weights(self, module)",
    "transformers:PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config)",
    "torch.nn:Module._save_to_state_dict(self, destination, prefix, keep_vars)",
    "torch.nn:Module._load_from_state_dict(self, state_dict, prefix, local_metadata, strict, missing_keys)",
    "transformers:PreTrainedConfig._get_generation_parameters(self)",
    "torch.nn:Module._apply(self, fn, recurse)",
    "transformers:GenerationMixin._prepare_generated_length(self, generation_config)",
    "transformers:GenerationMixin._prepare_cache_for_generation"
    "(self, generation_config, model_kwargs, generation_mode, batch_size)",
    "transformers:GenerationMixin._prefill(self, input_ids, generation_config, model_kwargs)",
    "transformers:GenerationMixin._sample"
    "(self, input_ids, logits_processor, stopping_criteria, generation_config, synced_gpus, streamer)",
    "transformers:GenerationMixin._prepare_generation_config(self, generation_config)",
    "transformers:GenerationMixin._validate_generation_mode(self, generation_mode, generation_config)",
    "transformers:GenerationMixin._assisted_decoding(self, input_ids, logits_processor, stopping_criteria, "
    "generation_config, synced_gpus, streamer, inputs_tensor, assistant_model, assistant_tokenizer, tokenizer)",
    "transformers:GenerationMixin._get_candidate_generator(self, generation_config)",
    "transformers:GenerationMixin._beam_search(self, input_ids, logits_processor, stopping_criteria)",
    "transformers:PreTrainedTokenizer._tokenize(self, text)",
    "transformers:PreTrainedTokenizer._convert_token_to_id(self, token)",
    "transformers:PreTrainedTokenizer._convert_id_to_token(self, index)",
    "transformers:PreTrainedTokenizer._save_pretrained(self, save_directory, file_names)",
]
