"""The server arguments that need no guard at any value, grouped by the reason."""

HARMLESS: dict[str, str] = {
    "They choose the model and how its weights are loaded, stored or quantized.": """
        model_path tokenizer_path revision model_impl model_config_parser json_model_override_args dtype
        context_length load_format model_loader_extra_config download_dir model_checksum
        delete_ckpt_after_loading decrypted_config_file decrypted_draft_config_file weight_version
        quantization quantization_param_path quantize_and_serve modelopt_quant modelopt_export_path
        modelopt_checkpoint_restore_path modelopt_checkpoint_save_path rl_quant_profile
        startup_weight_load_mode weight_loader_disable_mmap weight_loader_prefetch_checkpoints
        weight_loader_prefetch_num_threads weight_loader_drop_cache_after_load weight_cache_mode
        weight_cache_socket weight_cache_timeout weight_cache_transport modelexpress_config
        remote_instance_weight_loader_backend remote_instance_weight_loader_seed_instance_ip
        remote_instance_weight_loader_seed_instance_service_port
        remote_instance_weight_loader_send_weights_group_ports checkpoint_engine_wait_weights_before_ready
        cpu_offload_gb offload_group_size offload_num_in_group offload_prefetch_step offload_mode
        language_model_only disable_multimodal speculative_draft_model_path speculative_draft_model_revision
        speculative_draft_load_format speculative_draft_model_quantization speculative_token_map
        speculative_dspark_lm_head_dtype
    """,
    "They load code that the operator names. Code inside the server is trusted.": """
        trust_remote_code custom_weight_loader forward_hooks custom_sigquit_handler stat_loggers
    """,
    "They choose kernels or arithmetic inside a forward, which uses the slots that the gate checked.": """
        enable_fp32_lm_head enable_tf32_matmul bf16_gemm_backend fp8_gemm_runner_backend
        fp4_gemm_runner_backend disable_flashinfer_autotune flashinfer_autotune_skip_ops
        flashinfer_mla_disable_ragged enable_lean_attention triton_attention_num_kv_splits
        triton_attention_split_tile_size triton_attention_reduce_in_fp32 disable_chunked_prefix_cache
        prefill_kv_cache_dequant_dtype enable_flashmla_prefill_token_packing enable_fused_qk_norm_rope
        dsa_prefill_backend dsa_decode_backend dsa_paged_mqa_logits_backend dsa_topk_backend dsa_triton_union
        enable_dsa_fused_indexer enable_flashindexer speculative_dsa_topk_backend
        dsv4_prefill_backend mamba_backend mamba_ssm_dtype enable_mamba_cache_stochastic_rounding
        mamba_cache_philox_rounds linear_attn_backend linear_attn_decode_backend linear_attn_prefill_backend
        linear_attn_verify_backend mm_attention_backend enable_precise_embedding_interpolation
        enable_amd_monokernel enable_nvidia_megakernel enable_deterministic_inference rl_on_policy_target
        enable_torch_compile enable_torch_compile_debug_mode torch_compile_max_bs training_free_loop
        inkling2_loop_num_passes inkling2_loop_share_cache lora_backend max_lora_chunk_size
        experts_shared_outer_loras lora_use_virtual_experts
    """,
    "They capture forwards as CUDA graphs. The gate runs ahead of the forward, outside the graph.": """
        cuda_graph_config cuda_graph_backend_decode cuda_graph_backend_prefill cuda_graph_bs_decode
        cuda_graph_bs_prefill cuda_graph_max_bs_decode cuda_graph_max_bs_prefill
        cuda_graph_max_seq_len_prefill cuda_graph_prefill_max_context cuda_graph_persistence
        cuda_graph_persistence_config disable_cuda_graph disable_decode_cuda_graph disable_prefill_cuda_graph
        disable_cuda_graph_padding debug_cuda_graph enable_cudagraph_gc enable_profile_cuda_graph
    """,
    "They split weights and activations between ranks. Every rank still has its replica's rows.": """
        enable_p2p_check enable_nccl_nvls pre_warm_nccl enable_symm_mem enable_torch_symm_mem enable_mscclpp
        disable_custom_all_reduce enable_quant_communications boundary_reduction
        speculative_boundary_reduction enable_flashinfer_allreduce_fusion flashinfer_allreduce_fusion_backend
        enforce_disable_flashinfer_allreduce_fusion enable_aiter_allreduce_fusion
        disable_aiter_allreduce_fusion_in_prefill disable_aiter_allreduce_fusion_in_decode
        enable_attn_tp_input_scattered disable_attn_tp_gather enable_layernorm_sp layernorm_sp_min_tokens
        enable_scattered_sconv lm_head_vp_size mm_enable_dp_encoder enable_broadcast_mm_inputs_process
        enable_two_batch_overlap tbo_token_distribution_threshold enable_single_batch_overlap
        enable_dp_lm_head enable_tp_lm_head_all_to_all enable_dense_mlp_attn_tp
    """,
    "They place and run experts, which hold no KV. A step's time shows which ones its batch uses.": """
        ep_size moe_dp_size moe_dense_tp_size shared_experts_tp_size shared_experts_dwdp_size
        enable_shared_experts_attn_tp moe_a2a_backend moe_runner_backend moe_ascend_ops_config deepep_mode
        deepep_v2_mode deepep_config deepep_dispatcher_output_dtype fuseep_mode flashinfer_a2a_dispatch_type
        flashinfer_mxfp4_moe_precision disable_flashinfer_cutlass_moe_fp4_allgather
        enable_fused_moe_sum_all_reduce enable_w4a4_mxfp4_megamoe enable_megamoe_for_layernorm_sp
        disable_shared_experts_fusion enforce_shared_experts_fusion enable_waterfill ep_num_redundant_experts
        ep_dispatch_algorithm init_expert_location enable_eplb eplb_algorithm eplb_rebalance_num_iterations
        eplb_rebalance_layers_per_chunk eplb_min_rebalancing_utilization_threshold
        speculative_moe_a2a_backend speculative_moe_runner_backend speculative_enable_w4a4_mxfp4_megamoe
        kt_weight_path kt_method kt_cpuinfer kt_threadpool_count kt_num_gpu_experts
        kt_max_deferred_experts_per_token
    """,
    "They read weights on demand. No KV is kept, but a read is faster if any tenant needed it lately.": """
        enable_paged_experts paged_experts_num_resident paged_experts_enable_disk
        paged_experts_host_memory_gb ple_offload_embedding ple_offload_backend ple_offload_dir engram_config
        enable_hi_engram hi_engram_config max_loaded_loras max_host_loras max_loras_per_batch max_device_loras
        lora_eviction_policy device_lora_eviction_policy enable_lora_overlap_loading lora_drain_wait_threshold
    """,
    "They size pools and batches.": """
        mem_fraction_static max_total_tokens max_running_requests max_running_requests_cap max_prefill_tokens
        prefill_max_requests swa_full_tokens_ratio swa_prefix_tails max_mamba_cache_size
        mamba_full_memory_ratio int8_mamba_ckpt_size linear_replayssm_cache_len hicache_ratio hicache_size
        hicache_host_memory_fraction num_reserved_decode_tokens disaggregation_decode_extra_slots
        disaggregation_max_top_logprobs_num max_lora_rank lora_target_modules lora_strict_loading
    """,
    "They pace the scheduler, by counts and times and never by content.": """
        schedule_conservativeness scheduler_recv_interval num_continuous_decode_steps min_free_slots_delay
        prefill_decode_interval prefill_decode_interval_min_bs enable_prefill_delayer prefill_delayer_mode
        prefill_delayer_max_delay_passes prefill_delayer_max_delay_ms prefill_delayer_queue_min_ratio
        prefill_delayer_token_usage_low_watermark prefill_delayer_kv_high_watermark
        prefill_delayer_fill_ratio prefill_delayer_stall_ticks prefill_delayer_ttft_ticks
        disaggregation_decode_polling_interval hicache_storage_prefetch_retry_poll_interval
        hicache_storage_prefetch_retry_max_attempts
    """,
    "They shape one request's own prompt, sampling or reply.": """
        served_model_name chat_template hf_chat_template_name completion_template
        default_chat_template_kwargs reasoning_parser tool_call_parser inkling2_tool_call_author_name_mode
        enable_strict_thinking sampling_defaults preferred_sampling_params random_seed mlx_enable_sampling
        constrained_json_whitespace_pattern constrained_json_disable_any_whitespace
        constrained_json_max_whitespace_cnt speculative_accept_threshold_single
        speculative_accept_threshold_acc speculative_use_rejection_sampling speculative_use_block_verification
        skip_tokenizer_init enable_tokenizer_batch_encode disable_tokenizer_batch_decode stream_interval
        incremental_streaming_output stream_response_default_include_usage enable_cache_report
        return_input_ids return_output_ids enable_prefill_weight_versions disable_normalize_embedding
        mm_process_config image_processor_backend disable_fast_image_processor enable_watermark
        watermark_algorithm watermark_config watermark_key watermark_key_b watermark_keys
        watermark_context_window watermark_context_history_size watermark_default_enabled
        watermark_enforce_all watermark_max_probability watermark_mixing_probability watermark_ngram_len
        watermark_num_candidates watermark_skip_first_ngram_calls
    """,
    "They set SGLang's own limits on media, which hold beside the policy's.": """
        allowed_media_domains limit_mm_data_per_request media_url_max_file_size_mb media_url_timeout
    """,
    "They set up the HTTP server, which always serves the app behind kvguard's middleware.": """
        host port fastapi_root_path http2_max_concurrent_streams http2_initial_connection_window_size
        enable_http_worker_reuseport ssl_keyfile ssl_certfile batch_notify_size skip_server_warmup
    """,
    "They place the server's processes and threads, and watch over them.": """
        device base_gpu_id gpu_id_step numa_node sleep_on_idle watchdog_timeout soft_watchdog_timeout
        gc_threshold gc_freeze_on_idle_secs detokenizer_worker_num mm_io_worker_num mm_processor_worker_num
        dynamic_batch_tokenizer_batch_size dynamic_batch_tokenizer_batch_timeout
    """,
    "They set up internal ports, which ask for no key. Tenants must not be able to reach those.": """
        nnodes node_rank dist_init_addr dist_timeout nccl_port gated_launch_port engine_info_bootstrap_port
        remote_instance_weight_loader_start_seed_via_transfer_engine disaggregation_bootstrap_port
        disaggregation_ib_device mooncake_ib_device
    """,
    "They report counts, times and request ids to the operator.": """
        log_level_http uvicorn_access_log_exclude_prefixes decode_log_interval log_schedule_decisions
        enable_request_time_stats_logging show_time_cost gc_warning_threshold_secs enable_metrics
        enable_mfu_metrics enable_metrics_for_all_schedulers extra_metric_labels
        tokenizer_metrics_allowed_custom_labels tokenizer_metrics_custom_labels_header
        bucket_time_to_first_token bucket_inter_token_latency bucket_e2e_request_latency
        prompt_tokens_buckets generation_tokens_buckets prefill_delayer_forward_passes_buckets
        prefill_delayer_wait_seconds_buckets load_snapshot_publish_interval enable_forward_pass_metrics
        forward_pass_metrics_ipc_name forward_pass_metrics_worker_id enable_trace trace_modules
        otlp_traces_endpoint otlp_service_name expert_balancedness_report_mode enable_layerwise_nvtx_marker
    """,
    "They can write prompts or activations to the operator's logs and files, which no purge reaches.": """
        log_level log_requests log_requests_level log_requests_format log_requests_target crash_dump_folder
        export_metrics_to_file export_metrics_to_file_dir debug_tensor_dump_output_folder
        debug_tensor_dump_layers debug_tensor_dump_input_file msprobe_dump_config
        expert_distribution_recorder_mode expert_distribution_recorder_buffer_size
    """,
    "They add SGLang's own checks of KV, which can only log, end a request or stop the server.": """
        kv_canary kv_canary_real_data kv_canary_sweep_interval disaggregation_enable_kv_checksum
    """,
    "They matter only with a kind of parallelism that is refused.": """
        dense_dwdp_size enable_prefill_cp cp_strategy cp_kv_layout
        enable_cp_decode_attn_tp enable_cp_tp_group_sharing enable_elastic_expert_backup ep_join_mode
        ep_join_rank_offset max_ep_size elastic_ep_initial_size elastic_ep_scale_timeout
        elastic_ep_retiree_lifecycle elastic_ep_reuse_cuda_graph
    """,
    "They matter only with a kind of speculation that is refused.": """
        speculative_adaptive_config speculative_ngram_capacity speculative_ngram_match_type
        speculative_ngram_min_bfs_breadth speculative_ngram_max_bfs_breadth speculative_ngram_max_trie_depth
        speculative_ngram_external_corpus_path speculative_ngram_external_corpus_max_tokens
        speculative_ngram_external_sam_budget speculative_dflash_block_size speculative_dflash_draft_kv_ring
        speculative_dfly_block_size speculative_domino_candidate_pool_size
        speculative_dspark_sps_table_path speculative_dspark_confidence_sts_path
        speculative_dspark_align_verify_tokens_to_graph_tier uno_lora_path
    """,
    "They matter only with another feature, model or route that is refused.": """
        grpc_worker_threads grpc_response_timeout_secs sidecar_args
        lmcache_config_file flexkv_config_file unified_cache_external_linker_backend
        unified_cache_external_linker_config enable_linker_mla_dedup hisparse_config
        hicache_storage_head_partition hicache_storage_layer_partition
        disaggregation_decode_radix_cache_prompt_only encoder_urls encoder_register_urls
        encoder_bootstrap_port encoder_transfer_backend enable_adaptive_dispatch_to_encoder
        mm_global_cache_backend dllm_algorithm_config dllm_fdfo pdmux_config_path sm_group_num
        enable_weights_cpu_backup enable_draft_weights_cpu_backup checkpoint_prepare_on_startup
        disable_outlines_disk_cache uocr_doc_split uocr_doc_page_window uocr_max_page_tokens
        asr_max_buffer_seconds asr_max_concurrent_sessions
    """,
    "The tested versions of SGLang parse them, and open no socket for them.": """
        decoupled_spec_role decoupled_spec_rank decoupled_spec_bind_endpoint decoupled_spec_connect_endpoints
        spec_trace_dir
    """,
    "They record whether another argument was given.": """
        _max_running_requests_explicitly_set _moe_runner_backend_explicitly_set
        _radix_eviction_policy_explicitly_set _speculative_draft_quantization_explicitly_set
        _speculative_moe_runner_backend_explicitly_set _swa_full_tokens_ratio_explicitly_set
    """,
}
"""Fields of `ServerArgs`. An alias or a key of a `--config` file sets a field, so it needs no entry."""
