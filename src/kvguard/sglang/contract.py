"""Every name of SGLang's whose renaming would switch a guard off. `contract_check` verifies them at start.

A name stands under the module or class that defines it. A base class does not count, since its stub may
outlive the method that ran. `name(keyword)` adds the keyword arguments that kvguard reads or sets, and
`name@1.0` or `name@0.5` is for one version of SGLang. What is hooked or overridden must also be called from
one of the modules listed here, since SGLang may keep an old name for its users and call the new one itself.

tests/server/test_contract_is_complete.py compares this list with the source, and says what to add or remove.
SGLang's server arguments are listed in `flags`, and the fields that a client may send in `http.fields`.
"""

import re
from typing import NamedTuple

from kvguard.sglang.versions import IS_1_0

_ENTRY = re.compile(r"(\w+)(?:\(([^)]*)\))?(?:@(\S+))?")


class Name(NamedTuple):
    owner: str
    use: str
    name: str
    keywords: tuple[str, ...]
    applies: bool
    """False if it is for the other version of SGLang."""

    def __str__(self) -> str:
        return f"{self.owner.replace(':', '.')}.{self.name}"


class Owner:
    """A `module` or a `module:Class`, below `sglang.srt` unless it begins with `sglang`."""

    def __init__(
        self,
        path: str,
        *,
        hooks: str = "",  # functions with one of kvguard's hooks around them
        overrides: str = "",  # methods that a subclass replaces, or that are replaced on an instance
        assigns: str = "",  # attributes and globals that kvguard sets
        reads: str = "",  # private names, names read with a default, and members of kvguard's protocols
        mentions: str = "",  # what it calls, sets or uses as a key, but does not define
    ) -> None:
        path = path if path.startswith("sglang") else f"sglang.srt.{path}"
        uses = {
            "hooks": hooks,
            "overrides": overrides,
            "assigns": assigns,
            "reads": reads,
            "mentions": mentions,
        }
        this_version = ("", "1.0" if IS_1_0 else "0.5")
        self.names = [
            Name(path, use, name, tuple(re.findall(r"\w+", keywords)), version in this_version)
            for use, entries in uses.items()
            for name, keywords, version in _ENTRY.findall(entries)
        ]


# What SGLang 1.0 keeps in another module.
_REQ = "managers.req" if IS_1_0 else "managers.schedule_batch"
_REQ_TYPES = "managers.req_types" if IS_1_0 else "managers.schedule_batch"
_ADDER = "managers.scheduler_components.prefill_admission" if IS_1_0 else "managers.schedule_policy"
_FORWARD_MODE = "model_executor.forward_mode" if IS_1_0 else "model_executor.forward_batch_info"

_HTTP_PROCESS = (
    Owner(
        "entrypoints.http_server",
        hooks="_wait_and_warmup",
        assigns="get_serving",
        reads="app",
        mentions="openai_serving_responses",
    ),
    Owner("entrypoints.http_server:ORJSONRequest", hooks="json"),
    Owner("entrypoints.warmup", hooks="execute_warmups"),
    Owner("entrypoints.api_contract", hooks="generate_contract_error"),
    Owner("utils.auth", hooks="decide_request_auth"),
    Owner("managers.multi_tokenizer_mixin", hooks="write_data_for_multi_tokenizer"),
    Owner(
        "managers.tokenizer_manager:TokenizerManager",
        hooks="""__init__ generate_request abort_request _init_req_state _tokenize_one_request _tokenize_texts
            _create_tokenized_object _send_one_request _wait_one_response _handle_batch_request
            _handle_open_session_req_output _handle_batch_output@0.5""",
        assigns="async_dynamic_batch_tokenizer",
        reads="_dispatch_to_scheduler",
        mentions="prompt_tokens cached_tokens cached_tokens_details completion_tokens finish_reason index",
    ),
    Owner("managers.tokenizer_control_mixin:TokenizerControlMixin", hooks="open_session close_session"),
    Owner("lora.lora_registry:LoRARegistry", hooks="get_all_adapters"),
    Owner("entrypoints.anthropic.serving:AnthropicServing", hooks="handle_messages handle_count_tokens"),
    Owner("entrypoints.anthropic.protocol:AnthropicMessagesRequest", reads="metadata"),
    Owner("entrypoints.ollama.serving:OllamaServing", hooks="handle_chat"),
    Owner("entrypoints.systemone.serving", hooks="_read_image"),
    Owner("entrypoints.cohere.protocol:CohereEmbedRequest", reads="truncate@1.0"),
    Owner("entrypoints.openai.protocol:ResponsesRequest", reads="input previous_response_id"),
    Owner("entrypoints.openai.protocol:ResponsesResponse", assigns="error"),
    Owner(
        "entrypoints.openai.serving_base:OpenAIServingBase",
        hooks="handle_request",
        overrides="_validate_request _convert_to_internal_request",
    ),
    Owner(
        "entrypoints.openai.serving_chat:OpenAIServingChat",
        hooks="_render_and_encode_chat_template(use_cache)",
    ),
    Owner(
        "entrypoints.openai.serving_responses:OpenAIServingResponses",
        hooks="_make_request",
        overrides="_run_background_request",
        assigns="response_store msg_store background_tasks call_store@1.0 _active_stream_owners@1.0",
    ),
    Owner(
        "entrypoints.openai.responses_adapters",
        hooks="decode_reasoning_state",
        reads="_REASONING_STATE_PREFIX",
    ),
    Owner("entrypoints.openai.serving_decisions", hooks="_encode_all"),
    Owner("entrypoints.openai.serving_rerank:OpenAIServingRerank", hooks="_handle_non_streaming_request"),
    Owner("entrypoints.openai.serving_score:OpenAIServingScore", hooks="_handle_non_streaming_request"),
    Owner("entrypoints.openai.serving_tokenize:OpenAIServingTokenize", hooks="_handle_non_streaming_request"),
    Owner(
        "entrypoints.openai.serving_tokenize:OpenAIServingDetokenize", hooks="_handle_non_streaming_request"
    ),
    Owner(
        "entrypoints.openai.serving_transcription:OpenAIServingTranscription", hooks="create_transcription"
    ),
    Owner(
        "entrypoints.openai.parallel_prompt_encode",
        hooks="parallel_prompt_encode(text) encode_prompt_segments",
        assigns="_SEGMENT_CACHE_MAX_ENTRY_TOKENS",
    ),
    Owner("entrypoints.openai.parallel_prompt_encode:_SegmentEncoder", hooks="__init__"),
)

_MESSAGES = (
    Owner(
        "managers.io_struct:GenerateReqInput",
        hooks="regenerate_rid",
        assigns="""rid sampling_params session_params top_logprobs_num logprob_start_len images_config
            video_config mm_processor_kwargs""",
        reads="""stream parallel_sample_num cache_salt return_logprob token_ids_logprob image_data video_data
            audio_data min_dynamic_patch max_dynamic_patch image_max_dynamic_patch video_max_dynamic_patch""",
    ),
    Owner(
        "managers.io_struct:EmbeddingReqInput",
        assigns="rid sampling_params",
        reads="is_cross_encoder_request embedding_truncate@1.0",
    ),
    Owner(
        "managers.io_struct:TokenizedGenerateReqInput",
        assigns="cache_salt extra_key routing_key bootstrap_room session_id mm_inputs routed_dp_rank",
        reads="session_params return_logprob",
    ),
    Owner("managers.io_struct:BaseReq", assigns="rid http_worker_ipc"),
    Owner("managers.io_struct:SessionParams", assigns="id rid replace"),
    Owner("managers.io_struct:OpenSessionReqInput", assigns="session_id"),
    Owner("managers.io_struct:CloseSessionReqInput", assigns="session_id"),
    Owner("managers.io_struct:AbortReq", assigns="finished_reason"),
    Owner("managers.io_struct:BatchTokenIDOutput", reads="output_token_sampling_mask"),
    Owner("managers.io_struct:BatchStrOutput", reads="output_token_sampling_mask"),
    Owner(
        "sampling.sampling_params:SamplingParams",
        hooks="normalize",
        assigns="custom_params max_new_tokens min_new_tokens min_p temperature stop_regex_max_len",
        reads="n logit_bias stop_token_ids stop_regex",
    ),
    Owner(f"{_REQ_TYPES}:FINISH_ABORT", reads="message", mentions="type message status_code"),
)

_MEDIA = (
    Owner(
        "multimodal.processors.base_processor:BaseMultimodalProcessor",
        hooks="""load_mm_data(image_data video_data audio_data) process_and_combine_mm_data
            _prepare_mm_items_for_transport""",
        reads="_tokenizer@0.5",
        mentions="image_grid_thw",
    ),
    Owner("multimodal.multimodal_processor_mixin:MultimodalProcessorMixin", reads="_tokenizer@1.0"),
    Owner("multimodal.processors.glm4v", mentions="load_mm_data get_frames_as_tensor"),
    Owner(f"{_REQ_TYPES}:MultimodalProcessorOutput", assigns="padded_input_ids", reads="mm_items"),
    Owner("multimodal.cache.preprocess_cache:MultimodalPreprocessCache", hooks="__init__"),
    Owner("managers.mm_schedule", hooks="init_mm_embedding_cache"),
    Owner("utils.common", hooks="_assert_media_url_allowed@0.5"),
    Owner("multimodal.media_io", hooks="validate_remote_media_url@1.0"),
    Owner("utils.video_decoder:VideoDecoderWrapper", hooks="get_frames_at get_frames_as_tensor"),
)

_SCHEDULER = (
    Owner("server_args:ServerArgs", hooks="resolve_once check_server_args", reads="_resolution_finished"),
    Owner(
        "environ:Envs", reads="SGLANG_LOG_REQUEST_HEADERS SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE"
    ),
    Owner("entrypoints.engine", mentions="resolve_once check_server_args"),
    Owner("runtime_context", reads="_PLATFORM_PROBES"),
    Owner(
        "managers.scheduler:Scheduler",
        hooks="""__init__ init_model_worker init_disaggregation process_input_requests handle_generate_request
            handle_embedding_request handle_dumper_control open_session close_session _add_request_to_queue
            _abort_on_queued_limit _prefetch_kvcache _should_defer_prefill get_new_batch_prefill
            update_running_batch run_batch process_batch_result send_abort_output on_idle
            _poll_timeout_aborts get_next_batch_to_run""",
        assigns="_pending_chunked_abort_req",
        reads="_emits_output_at_grammar_barrier@1.0",
    ),
    Owner(
        f"{_REQ}:Req",
        overrides="update_finish_state _check_str_based_finish",
        assigns="""cache_salt _user_cache_salt@1.0 skip_radix_cache_insert discard_output_reason to_finish
            finished_reason finished_len finished_output require_reasoning return_hidden_states
            return_routed_experts return_indexer_topk return_sampling_mask routed_experts indexer_topk
            token_indices_to_pool multi_item_delimiter_indices token_type_ids logprob_start_len tokenizer
            grammar_key bootstrap_host bootstrap_room""",
    ),
    Owner(_REQ, assigns="re"),
    Owner(
        "managers.schedule_batch:ScheduleBatch",
        hooks="_get_decode_retraction_order@0.5 cumulate_penalty_output_tokens@0.5 prepare_for_extend@0.5",
        assigns="batch_is_full",
    ),
    Owner("managers.schedule_batch", hooks="decode_retraction_order@1.0"),
    Owner("managers.schedule_policy:SchedulePolicy", hooks="calc_priority@0.5"),
    Owner("managers.schedule_policies.planner:SchedulePlanner", hooks="calc_priority@1.0"),
    Owner(
        f"{_ADDER}:PrefillAdder",
        hooks="add_chunked_req add_one_req(truncation_align_size) _select_prefill_admission(has_chunked_req)",
        assigns="chunked_req_limit",
    ),
    Owner(f"{_ADDER}:_PrefillAdmission", reads="is_chunked"),
    Owner(f"{_ADDER}:AddReqResult", reads="NO_TOKEN"),
    Owner("mem_cache.prefill_budget:PrefillBudget", assigns="total_offset@0.5"),
    Owner("managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager", reads="_session"),
    Owner(
        "managers.data_parallel_controller:DataParallelController",
        hooks="send_control_message maybe_external_dp_rank_routing follow_bootstrap_room_scheduler",
    ),
    Owner(
        "managers.scheduler_components.request_receiver:SchedulerRequestReceiver",
        hooks="_split_work_and_control_reqs",
    ),
    Owner(
        "managers.scheduler_components.output_streamer:SchedulerOutputStreamer",
        hooks="get_cached_tokens_details",
    ),
    Owner("session.session_controller:SessionController", hooks="open _close maybe_reap"),
    Owner("session.session_controller:Session", hooks="create_req"),
    Owner("session.session_controller:SessionReqNode", assigns="parent@0.5 children@0.5"),
)

_OUTPUTS = (
    Owner(
        "managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor",
        hooks="""process_batch_result_prefill _append_prefill_hidden_states(req logits_output store)
            materialize_sampling_mask_output _maybe_collect_routed_experts _maybe_collect_indexer_topk""",
        reads="_get_prefill_hidden_capture_mode",
    ),
    Owner(
        "managers.scheduler_components.logprob_result_processor:SchedulerLogprobResultProcessor",
        hooks="add_input_logprob_return_values add_logprob_return_values",
    ),
    Owner("layers.logprob_processor", hooks="get_top_logprobs_chunk@0.5"),
    Owner("layers.sampler:Sampler", hooks="forward(logprob_logits)"),
    Owner("layers.pooler", hooks="pool_hidden_states"),
    Owner("layers.pooler:PoolingType", reads="MEAN"),
    Owner("sampling.penaltylib.orchestrator:BatchedPenalizerOrchestrator", reads="is_required@0.5"),
    Owner("sampling.penaltylib.frequency_penalty", reads="BatchedFrequencyPenalizer@0.5"),
    Owner("sampling.penaltylib.presence_penalty", reads="BatchedPresencePenalizer@0.5"),
    Owner("sampling.penaltylib.repetition_penalty", reads="BatchedRepetitionPenalizer@0.5"),
    Owner("sampling.penaltylib.min_new_tokens", reads="BatchedMinNewTokensPenalizer@0.5"),
)

_GRAMMARS = (
    Owner(
        "constrained.grammar_manager:GrammarManager",
        hooks="__init__ process_req_with_grammar get_ready_grammar_requests",
        assigns="SGLANG_GRAMMAR_POLL_INTERVAL",
        mentions="thinking_budget",
    ),
    Owner(
        "constrained.base_grammar_backend:BaseGrammarBackend",
        hooks="get_cached_or_future_value",
        assigns="executor",
    ),
    Owner(
        "constrained.xgrammar_backend:XGrammarGrammarBackend",
        assigns="grammar_compiler",
        reads="_tokenizer_info",
    ),
    Owner("constrained.xgrammar_backend:XGrammarGrammar", hooks="accept_token fill_vocab_mask rollback"),
    Owner("constrained.reasoner_grammar_backend:ReasonerGrammarBackend", reads="grammar_backend"),
    Owner("constrained.reasoner_grammar_backend:ReasonerGrammarObject", reads="grammar"),
)

_TREE = (
    Owner(
        "mem_cache.cache_init_params:CacheInitParams",
        assigns="disable tree_core_backend component_registry_override",
    ),
    Owner("mem_cache.base_prefix_cache:BasePrefixCache", overrides="free_kv_row@0.5"),
    Owner(
        "mem_cache.unified_radix_cache:UnifiedRadixCache",
        overrides="""reset match_prefix touch_prefix checkpoint(up_to) insert claim_kv_row free_kv_row@1.0
            on_release _drain_device_frees evictable_size protected_size full_evictable_size
            full_protected_size""",
        reads="_apply_eviction_result",
    ),
    Owner(
        "mem_cache.unified_cache.unified_tree_core:UnifiedTreeCore",
        overrides="""reset _add_new_node _unevict_node_on_insert _touch_node _split_node _unregister_node
            _evict_component_and_detach_lru(host_frees) inc_lock_ref dec_lock_ref evict_device_start
            evict_device_next_node evict_device_end""",
        reads="_delete_unbacked_device_leaf",
    ),
    Owner("mem_cache.unified_cache.unified_tree_core:UnifiedTreeNode", assigns="key last_access_time"),
    Owner("mem_cache.radix_cache:RadixKey", assigns="cache_salt"),
)

_POOLS = (
    Owner(
        "mem_cache.allocator.base:BaseTokenToKVPoolAllocator",
        overrides="free_group_end",
        assigns="free_pages",
    ),
    Owner(
        "mem_cache.allocator.token:TokenToKVPoolAllocator",
        overrides="alloc free free_page_ids clear",
        assigns="free_pages",
    ),
    Owner(
        "mem_cache.allocator.paged:PagedTokenToKVPoolAllocator",
        overrides="alloc alloc_extend alloc_decode free free_page_ids free_group_end clear",
        assigns="free_pages",
    ),
    Owner("mem_cache.memory_pool:ReqToTokenPool", overrides="free_rows"),
    Owner("mem_cache.memory_pool:MambaPool", reads="_slot_siblings _intermediate_conv_window_phys"),
)

_HYBRIDS = (
    Owner(
        "mem_cache.unified_cache.components.base:TreeComponent",
        overrides="evict_component apply_component_action",
    ),
    Owner(
        "mem_cache.unified_cache.components.swa:SWAComponent",
        overrides="""evict_component apply_component_action
            _recover_from_incoming(node incoming_full cache_actions)""",
        reads="_free_out_of_window_slots",
    ),
    Owner(
        "mem_cache.allocator.swa:SWATokenToKVPoolAllocator",
        overrides="free_swa free_swa_segment free_full free_group_end",
    ),
    Owner("mem_cache.base_prefix_cache:BasePrefixCache", overrides="evict_sliding_windows@0.5"),
    Owner("mem_cache.static_kv_storage:StaticKVStorage", overrides="advance@1.0"),
    Owner("mem_cache.allocation", mentions="advance@1.0"),
    Owner(
        "mem_cache.unified_cache.components.mamba:MambaComponent",
        overrides="""evict_component apply_component_action _alloc_mamba_slot commit_insert_component_data
            _try_alloc_mamba_slot@1.0 cleanup_after_caching_req""",
    ),
    Owner(
        "mem_cache.allocator.mamba:MambaSlotAllocator",
        overrides="alloc _do_alloc alloc_group_end free clear",
        assigns="free_slots",
    ),
)

_SPECULATION = (
    Owner(
        "mem_cache.allocation",
        hooks="""alloc_for_spec_decode(batch cur_kv_lens_cpu nxt_kv_lens nxt_kv_lens_cpu num_needed_tokens)
            assign_req_to_token_pool_func""",
    ),
    Owner("speculative.eagle_utils", mentions="alloc_for_spec_decode"),
    Owner("environ:Envs", reads="SGLANG_ENABLE_PP_SPEC SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH@1.0"),
    Owner("speculative.dflash_info_v2", mentions="alloc_for_spec_decode"),
    Owner("layers.attention.linear.utils", hooks="build_verify_intermediate_state_indices"),
    Owner("layers.attention.linear.gdn_backend", mentions="build_verify_intermediate_state_indices"),
    Owner("layers.attention.linear.kda_backend", mentions="build_verify_intermediate_state_indices"),
    Owner("speculative.base_spec_worker:BaseSpecWorker", reads="_draft_model_runners"),
    Owner("managers.utils:GenerationBatchResult", assigns="accept_lens block_accept_lens"),
)

_HICACHE = (
    Owner(
        "mem_cache.unified_radix_cache:UnifiedRadixCache",
        overrides="""register_sidecar_pool attach_storage_backend _track_write_through_node writing_check
            _finish_write_through_ack write_backup_storage load_back(req) _handle_prefetch_result
            prefetch_from_storage(matched_prefix_tokens cache_salt) _can_fence_write_back_on_streams@1.0
            _write_back_batch_tokens@1.0 init_hicache evict_for_alloc""",
    ),
    Owner(
        "mem_cache.unified_cache.unified_tree_core:UnifiedTreeCore",
        overrides="commit_backup build_load_back_spec commit_load_back insert_host",
    ),
    Owner("mem_cache.pool_host.base:HostKVCache", overrides="alloc free clear"),
    Owner("mem_cache.pool_host.mamba:MambaPoolHost", overrides="alloc free clear"),
    Owner(f"{_REQ}:ReqKvInfo", assigns="mamba_cow_src_index mamba_needs_clear"),
    Owner("environ:Envs", reads="SGLANG_OPT_MAMBA_HOST_ONLY_CHECKPOINT@1.0"),
    Owner(
        "managers.cache_controller:HiCacheController",
        assigns="storage_backend page_get_func page_set_func",
        reads="_generic_page_set",
    ),
    Owner(
        "mem_cache.hybrid_cache.hybrid_cache_controller:HybridCacheController",
        overrides="load _storage_hit_query _page_backup",
    ),
    Owner("mem_cache.hicache_storage:HiCacheFile", reads="_get_suffixed_key _evictor"),
)

_KV_EVENTS = (
    Owner(
        "mem_cache.events:KVCacheEventRecorder",
        overrides="record_store(medium) record_remove record_all_cleared take",
    ),
    Owner("mem_cache.unified_cache.unified_tree_core:UnifiedTreeCore", assigns="kv_events"),
    Owner("mem_cache.unified_cache.unified_tree_core:UnifiedTreeNode", assigns="event_hash_value"),
    Owner("mem_cache.unified_cache.unified_tree_core_interface", mentions="take"),
)

_PIPELINE = (Owner("managers.io_struct:TokenizedGenerateReqInput", assigns="sampling_params session_params"),)

_GRPC = (
    Owner("entrypoints.grpc_server", hooks="serve_grpc@0.5"),
    Owner("sglang.launch_server", mentions="serve_grpc@0.5"),
    Owner("server_args:ServerArgs", hooks="url@0.5"),
    Owner(
        "managers.tokenizer_manager",
        mentions="""index completion_tokens output_token_logprobs output_top_logprobs
            output_token_ids_logprobs input_top_logprobs""",
    ),
    Owner(f"{_REQ_TYPES}:FINISH_MATCHED_STR", mentions="matched"),
)

_MOONCAKE_STORE = (
    Owner("mem_cache.storage.mooncake_store.mooncake_store:MooncakeBaseStore", hooks="register_buffer"),
)

_NIXL = (
    Owner(
        "disaggregation.nixl.conn:NixlKVManager",
        overrides="add_transfer_request(wait_event)@0.5 transfer_worker@0.5 _await_handles@0.5 "
        "_handle_abort_notification@0.5 _on_transfer@1.0",
    ),
)

_DISAGGREGATION = (
    Owner(
        "disaggregation.prefill:SchedulerDisaggregationPrefillMixin",
        hooks="""_send_kv_chunk(last_chunk end_idx)@0.5 _send_kv(end_idx)@1.0
            process_batch_result_disagg_prefill""",
    ),
    Owner("disaggregation.prefill:PrefillBootstrapQueue", hooks="add"),
    Owner(
        "disaggregation.decode:DecodePreallocQueue",
        hooks="add _pre_alloc _send_kv_metadata _update_handshake_waiters",
        assigns="_defer_publish@1.0",
    ),
    Owner(
        "disaggregation.decode:DecodeTransferQueue",
        hooks="""_poll_with_metadata_gate _commit_transfer_to_req _defer_release _do_release
            resolve_deferred_releases""",
        assigns="deferred_kv_release_timeout",
    ),
    Owner("disaggregation.decode:DecodeRequest", assigns="kv_receiver waiting_for_input"),
    Owner(
        "disaggregation.common.conn:CommonKVManager",
        hooks="__init__ is_abort_release_safe apply_prefill_status(bootstrap_room)",
        assigns="kv_status_msg_carries_reason",
        reads="_staging_outstanding _deferred_ack_poisoned_rooms",
    ),
    Owner(
        "disaggregation.base.conn:KVArgs", assigns="kv_data_ptrs kv_data_lens kv_item_lens kv_cache_dtype_str"
    ),
    Owner(
        "disaggregation.mooncake.conn:MooncakeKVManager",
        overrides="""send_kvcache send_kvcache_slice send_kvcache_dcp _handle_abort_notification@0.5
            _on_transfer@1.0""",
    ),
    Owner("layers.radix_attention:RadixAttention", assigns="k_scale v_scale"),
    Owner("disaggregation.mooncake.conn", mentions="apply_prefill_status@0.5"),
    Owner(
        "disaggregation.common.conn:CommonKVSender",
        hooks="abort",
        assigns="_early_send_wait_event@0.5 _next_send_wait_event@1.0",
    ),
    Owner(
        "disaggregation.common.conn:CommonKVReceiver",
        hooks="_send_abort_notification",
        overrides="send_metadata",
    ),
    Owner("disaggregation.utils", hooks="prepare_abort", reads="_is_fake_transfer"),
    Owner(
        "disaggregation.utils:MetadataBuffers",
        hooks="set_buf",
        reads="""output_token_logprobs_val output_token_logprobs_idx output_top_logprobs_val
            output_top_logprobs_idx output_token_sampling_mask_len output_token_sampling_mask_idx
            output_token_sampling_logprobs output_topk_p output_topk_index output_hidden_states
            output_dsa_topk_indices""",
    ),
    Owner("mem_cache.common", hooks="backup_kv_cache restore_kv_cache checkpoint_kv_cache"),
    Owner("mem_cache.kv_cache_builder", hooks="resolve_decode_retraction_backup"),
)

_SPARSE = (
    Owner(
        "layers.attention.dsa.utils",
        hooks="should_use_dsa_fused_topk should_remap_pd_dsa_seed_to_local_slots",
    ),
    Owner("layers.attention.dsa_backend", mentions="should_use_dsa_fused_topk"),
)

_FUSED_ATTENTION = (
    Owner(
        "layers.attention.triton_backend:TritonAttnBackend",
        overrides="init_forward_metadata init_forward_metadata_out_graph forward_extend",
        assigns="""decode_attention_fwd extend_attention_fwd extend_attention_fwd_unified
            dense_prefill_attention_fwd verify_splitkv_fwd verify_shared_kv_fwd""",
        mentions="logit_cap use_pdl sliding_window_size",
    ),
    Owner("models.gpt_oss:GptOssAttention", reads="sinks"),
    Owner("models.gemma3n_causal:Gemma3nAttention", reads="is_kv_shared_layer"),
    Owner("models.gemma4_causal:Gemma4Attention", reads="is_kv_shared_layer"),
)

# The other members of the protocols that describe SGLang's objects. Renamed, one would raise in mid-request.
_PROTOCOLS = (
    Owner(
        "configs.model_config:ModelConfig",
        reads="""vocab_size context_len is_image_understandable_model is_audio_understandable_model
            is_encoder_decoder""",
    ),
    Owner("layers.logits_processor:LogitsProcessorOutput", reads="input_token_logprobs hidden_states"),
    Owner(
        "managers.io_struct:EmbeddingReqInput",
        reads="text input_ids image_data video_data audio_data lora_path is_single batch_size",
    ),
    Owner("managers.io_struct:GenerateReqInput", reads="text input_ids lora_path is_single batch_size"),
    Owner("managers.io_struct:OpenSessionReqInput", reads="capacity_of_str_len streaming timeout"),
    Owner("managers.io_struct:SessionParams", reads="offset drop_previous_output"),
    Owner(
        "managers.io_struct:TokenizedGenerateReqInput",
        reads="input_ids sampling_params logprob_start_len top_logprobs_num token_ids_logprob",
    ),
    Owner(f"{_REQ_TYPES}:FINISH_ABORT", reads="to_json"),
    Owner(
        f"{_REQ_TYPES}:MultimodalDataItem",
        reads="modality identity hash feature model_specific_data offsets set_pad_value set_identity",
    ),
    Owner(f"{_REQ_TYPES}:MultimodalProcessorOutput", reads="mrope_positions build_padded_input_ids"),
    Owner("managers.schedule_batch:NextBatchPlan", reads="running_batch batch_to_run"),
    Owner(
        f"{_REQ}:Req",
        reads="""sampling_params rid kv origin_input_ids output_ids seqlen prefix_len extend_len extend_end
            last_node cache_request_handle is_retracted retracted_stain retraction_count cached_tokens
            is_prefill_only beam_group grammar extra_key lora_id multimodal_inputs input_embeds
            positional_embed_overrides output_ids_through_stop return_logprob logprob
            bootstrap_port metadata_buffer_index disagg_kv_sender
            finished set_finish_with_abort inflight_steps@1.0""",
    ),
    Owner(
        f"{_REQ}:ReqKvInfo",
        reads="""req_pool_idx cache_protected_len kv_allocated_len holds_kv mamba_pool_idx
            mamba_last_track_seqlen mamba_ping_pong_track_buffer""",
        assigns="retraction_backup",
    ),
    Owner(
        "managers.schedule_batch:ScheduleBatch",
        reads="""reqs decoding_reqs forward_mode forward_iter device model_config spec_algorithm
            req_pool_indices seq_lens seq_lens_cpu out_cache_loc prefix_lens extend_lens
            is_prefill_only has_grammar return_logprob return_hidden_states mamba_track_indices
            mamba_clear_indices mamba_cow_src_indices mamba_cow_dst_indices is_empty
            new_tokens_required_next_decode filter_batch release_req@0.5""",
    ),
    Owner(
        "managers.scheduler:Scheduler",
        reads="""token_to_kv_pool_allocator tree_cache waiting_queue chunked_req forward_ct page_size
            truncation_align_size chunked_prefill_size max_running_requests max_req_input_len
            is_generation enable_hierarchical_cache tokenizer grammar_manager dp_tp_cpu_group
            new_token_ratio_tracker ipc_channels collect_inflight_reqs abort_request
            init_req_max_new_tokens get_num_allocatable_reqs request_retirer@1.0""",
    ),
    Owner("managers.tokenizer_manager:ReqState", reads="dispatched"),
    Owner(
        "managers.tokenizer_manager:TokenizerManager",
        reads="""model_config served_model_name is_generation allow_auto_truncate disaggregation_mode
            lora_ref_cache rid_to_state asyncio_tasks server_args""",
    ),
    Owner(
        "managers.utils:GenerationBatchResult",
        reads="logits_output extend_input_len_per_req extend_logprob_start_len_per_req",
    ),
    Owner(
        "mem_cache.allocator.base:BaseTokenToKVPoolAllocator",
        reads="size_full page_size get_kvcache available_size create_prefill_budget",
    ),
    Owner(
        "mem_cache.allocator.swa:SWATokenToKVPoolAllocator", reads="full_attn_allocator swa_attn_allocator"
    ),
    Owner(
        "mem_cache.cache_init_params:CacheInitParams",
        reads="req_to_token_pool decoder_swa_bounded_replay swa_gates_prefix_match",
    ),
    Owner("mem_cache.memory_pool:ReqToTokenPool", reads="req_to_token"),
    Owner("mem_cache.radix_cache:RadixKey", reads="token_ids extra_key is_bigram limit child_key"),
    Owner(
        "mem_cache.registry:TreeCacheBuildContext",
        reads="""params server_args model_config is_hybrid_swa is_hybrid_ssm disable_radix_cache
            enable_hierarchical_cache""",
    ),
    Owner(
        "mem_cache.unified_cache.components.base:ComponentData",
        reads="value host_value lock_ref host_lock_ref",
    ),
    Owner(
        "mem_cache.unified_cache.unified_tree_core:UnifiedTreeNode",
        reads="id parent children component_data evicted write_through_pending_id load_back_pending_id",
    ),
    Owner("mem_cache.unified_radix_cache:UnifiedRadixCache", reads="lock unlock"),
    Owner(
        f"{_FORWARD_MODE}:ForwardMode",
        reads="is_idle is_decode is_extend is_mixed is_extend_without_speculative",
    ),
    Owner(
        "sampling.sampling_batch_info:SamplingBatchInfo",
        reads="logit_bias grammars acc_additive_penalties@0.5 penalizer_orchestrator@0.5 penalties@1.0",
    ),
    Owner("sampling.sampling_params:SamplingParams", reads="ignore_eos top_k"),
    Owner(
        "session.session_controller:Session", reads="session_id timeout req_nodes@0.5 is_timed_out turns@1.0"
    ),
    Owner("session.session_controller:SessionController", reads="get"),
    Owner("model_executor.model_runner:ModelRunner", reads="req_to_token_pool"),
    Owner(
        "managers.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor",
        reads="is_generation",
    ),
    Owner("managers.scheduler_components.request_retirer:RequestRetirer", reads="retract@1.0"),
)

GUARD = (
    *(*_HTTP_PROCESS, *_MESSAGES, *_MEDIA, *_SCHEDULER, *_OUTPUTS, *_GRAMMARS, *_TREE, *_POOLS),
    *(*_HYBRIDS, *_SPECULATION, *_HICACHE, *_DISAGGREGATION, *_FUSED_ATTENTION, *_PROTOCOLS),
    *(*_KV_EVENTS, *_PIPELINE, *_GRPC, *_MOONCAKE_STORE, *_NIXL),
    *_SPARSE,
)
"""Verified in every guarded server, whichever features it uses."""

CPU_PLATFORM = (
    Owner("platforms.cpu:CpuDeviceMixin", assigns="_enum"),
    Owner("platforms.cpu:CpuSRTPlatform", assigns="capabilities"),
    Owner(
        "platforms.interface:SRTPlatform",
        overrides="""init_backend apply_server_args_defaults get_default_attention_backend
            support_mamba_cache_extra_buffer supports_speculative_algorithm
            supports_speculative_draft_attention_backend get_speculative_cache_locs_fn""",
    ),
    Owner("model_executor.model_runner", mentions="init_backend"),
    Owner("layers.attention.torch_native_backend:TorchNativeAttnBackend", hooks="__init__"),
    Owner("layers.attention.base_attn_backend:AttentionBackend", assigns="forward"),
    Owner("distributed.parallel_state", hooks="initialize_model_parallel", assigns="is_hip"),
    Owner("distributed.bootstrap", mentions="initialize_model_parallel"),
    Owner("configs.update_config", hooks="adjust_config_with_unaligned_cpu_tp"),
    Owner("model_executor.model_runner", mentions="adjust_config_with_unaligned_cpu_tp"),
    Owner("arg_groups.platform_hook", mentions="apply_server_args_defaults"),
    Owner("arg_groups.model_override_base", mentions="get_default_attention_backend"),
    Owner("arg_groups.mamba_hook", mentions="support_mamba_cache_extra_buffer"),
    Owner(
        "arg_groups.speculative_hook",
        mentions="supports_speculative_algorithm supports_speculative_draft_attention_backend",
    ),
    Owner("sglang.kernels.ops.speculative.cache_locs", mentions="get_speculative_cache_locs_fn"),
    Owner("arg_groups.fields.memory:Memory", assigns="hicache_io_backend hicache_mem_layout"),
    Owner("environ:Envs", assigns="SGLANG_MAMBA_CONV_DTYPE", reads="SGLANG_PLATFORM"),
    Owner("mem_cache.pool_host.base", assigns="HICACHE_HOST_MEMORY_RESERVE_BYTES"),
    Owner("mem_cache.pool_host.base:HostKVCache", assigns="pin_memory"),
    Owner(
        "mem_cache.pool_host.mha",
        assigns="transfer_kv_direct transfer_kv_all_layer_direct_lf_pf transfer_kv_per_layer_direct_pf_lf",
    ),
    Owner(
        "mem_cache.pool_host.mla",
        assigns="transfer_kv_direct transfer_kv_all_layer_direct_lf_pf transfer_kv_per_layer_direct_pf_lf",
    ),
    Owner("mem_cache.pool_host.dsa", assigns="transfer_kv_direct"),
    Owner(
        "mem_cache.pool_host.mamba",
        assigns="transfer_kv_all_layer_direct_lf_pf transfer_kv_per_layer_direct_pf_lf",
    ),
    Owner("arg_groups.model_hook", hooks="handle_model_specific_adjustments"),
    Owner("arg_groups.pipeline", mentions="handle_model_specific_adjustments"),
    Owner("layers.attention.dsa.dsa_indexer:Indexer", assigns="forward_native"),
    Owner(
        "layers.attention.base_attn_backend:AttentionBackend",
        overrides="forward update_verify_buffers_to_fill_after_draft",
    ),
    Owner("speculative.eagle_worker_common", mentions="update_verify_buffers_to_fill_after_draft"),
    Owner(
        "speculative.draft_utils:DraftBackendFactory",
        assigns="_create_dsa_prefill_backend _create_dsa_decode_backend",
    ),
    Owner("hardware_backend.gpu.quantization.awq_kernels", assigns="awq_dequantize"),
    Owner(
        "layers.attention.mamba.mamba",
        assigns="causal_conv1d_fn causal_conv1d_fn_triton causal_conv1d_update causal_conv1d_update_triton",
    ),
    Owner("sglang.kernels.ops.mamba.causal_conv1d_triton:CausalConv1dOp", assigns="forward_native@1.0"),
    Owner("sglang.kernels.ops.speculative.spec_tree", assigns="_is_xpu"),
    Owner("arg_groups.speculative_hook", hooks="_handle_dspark", assigns="resolving_view"),
    Owner("speculative.spec_info", mentions="_handle_dspark"),
    Owner("speculative.eagle_utils", hooks="_verify_uses_greedy(is_cpu)"),
    *(
        Owner(f"sglang.kernels.ops.attention.fla.{module}", assigns="exp")
        for module in ("op", "chunk_delta_h", "chunk_o", "fused_recurrent")
    ),
    Owner("layers.attention.hybrid_linear_attn_backend", hooks="_reconstruct_ssm_from_tuples@1.0"),
    Owner("sglang.kernels.ops.attention.fla.layernorm_gated", assigns="_get_sm_count"),
    Owner("sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent", assigns="_sm_count@1.0"),
    Owner(
        "sglang.kernels.ops.mamba.mamba_state_scatter_triton",
        assigns="fused_mamba_state_scatter_with_mask fused_conv_window_scatter_with_mask",
    ),
    Owner("mem_cache.kv_cache_configurator:KVCacheConfigurator", hooks="_linear_lossless_verify_enabled@1.0"),
    Owner(
        "distributed.parallel_state",
        assigns="_is_cpu all_gather_single reg_all_to_all_single",
        reads="_groups",
    ),
    Owner("distributed.parallel_state:GroupCoordinator", reads="_all_to_all_single"),
    Owner("layers.dp_attention", assigns="memcpy_func"),
    Owner("layers.moe.fused_moe_native", assigns="moe_forward_native"),
    Owner(
        "model_executor.forward_batch_info", assigns="_is_cpu", mentions="get_cpu_graph_seq_len_fill_value"
    ),
    Owner("layers.attention.triton_backend:TritonAttnBackend", hooks="init_forward_metadata"),
    Owner("layers.attention.triton_backend:ForwardMetadata", assigns="custom_mask kv_indptr"),
    Owner("model_executor.runner.eager_runner", mentions="init_forward_metadata"),
    Owner("lora.layers", assigns="torch"),
    Owner("lora.backend.torch_backend", assigns="torch"),
    Owner("managers.scheduler:Scheduler", hooks="init_disaggregation", assigns="enable_overlap@0.5"),
    Owner(
        "disaggregation.prefill:SchedulerDisaggregationPrefillMixin",
        overrides="maybe_send_cached_prefix_chunk@0.5",
    ),
    Owner("disaggregation.mooncake.conn:MooncakeKVSender", assigns="supports_host_tensor_indices"),
)
"""Verified where `SGLANG_PLATFORM` selects kvguard's, with or without a policy."""
