"""What each of vLLM's settings does to KV: its engine arguments, its variables, and the fields of a request.

A name that is not here counts as one that changes KV, and the log says so.
A test fails while a supported release has such a name.
"""

import enum


class Effect(enum.Enum):
    CHANGES_KV = enum.auto()  # Away from its default, it enters the identity.
    CHANGES_ADAPTERS = enum.auto()  # The same, for requests with a LoRA adapter alone.
    COVERED = enum.auto()  # What it does shows in another fact, in the block hash, or in `support_checks`.
    HARMLESS = enum.auto()  # It changes KV by rounding at most, as another batch or another GPU would.


TABLE = {
    Effect.CHANGES_KV: """
        worker_extension_cls
        model_class_overrides worker_cls additional_config code_revision use_replayssm replayssm_buffer_len
        swa_bounded_replay model_loader_extra_config.pattern ec_transfer_config.ec_connector
        compilation_config.inductor_passes attention_config.disable_flashinfer_q_quantization
        attention_config.use_prefill_query_quantization attention_config.indexer_kv_dtype
        attention_config.indexer_logits_dtype attention_config.hisparse_config attention_config.use_non_causal

        VLLM_MOE_ROUTING_SIMULATION_STRATEGY VLLM_FLOAT32_MATMUL_PRECISION VLLM_MARLIN_INPUT_DTYPE
        VLLM_HUMMING_ONLINE_QUANT_CONFIG VLLM_HUMMING_INPUT_QUANT_CONFIG VLLM_HUMMING_USE_F16_ACCUM
        VLLM_DEEPEPLL_NVFP4_DISPATCH VLLM_FP8_MOE_REQUANT VLLM_FP8_MOE_REQUANT_ACT VLLM_B12X_MOE_FP4_FORCE_A16
        VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE VLLM_CPU_INT4_W4A8 VLLM_ROCM_QUICK_REDUCE_QUANTIZATION
        VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT VLLM_ROCM_USE_AITER_MOE_SITUV2 VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4
        VLLM_ROCM_MUSE_MOE_ONLINE_QUANT VLLM_VIDEO_LOADER_BACKEND VLLM_MEDIA_CONNECTOR

        pooling_params.extra_kwargs lora_request.is_3d_lora_weight
    """,
    Effect.CHANGES_ADAPTERS: """
        enable_mixed_moe_lora_format enable_moe_shared_loras
    """,
    Effect.COVERED: """
        model model_weights revision load_format trust_remote_code hf_config_path config_format hf_overrides model_impl
        tokenizer tokenizer_revision dtype quantization quantization_config kv_cache_dtype kv_cache_dtype_skip_layers
        kv_sharing_fast_prefill block_size mamba_block_size prefix_match_unit mamba_cache_mode mamba_cache_dtype
        mamba_ssm_cache_dtype disable_sliding_window disable_hybrid_kv_cache_manager max_model_len
        prefix_caching_hash_algo enable_prefix_caching attention_backend attention_config.backend
        attention_config.backend_per_kind tensor_parallel_size pipeline_parallel_size prefill_context_parallel_size
        cp_kv_cache_interleave_size
        decode_context_parallel_size speculative_config spec_method spec_model spec_tokens runner convert pooler_config
        diffusion_config aux_output_config enable_return_routed_experts kv_transfer_config kv_offloading_size
        kv_offloading_backend media_io_kwargs mm_processor_kwargs mm_device_do_normalize mm_hasher_algorithm
        mm_encoder_attn_dtype mm_encoder_fp8_scale_path video_pruning_rate video_pruning_method lora_dtype
        lora_target_modules enable_tower_connector_lora default_mm_loras
        enable_lora_embedding_modules

        VLLM_BATCH_INVARIANT VLLM_KV_CACHE_LAYOUT VLLM_SSM_CONV_STATE_LAYOUT VLLM_PP_LAYER_PARTITION VLLM_MLA_DISABLE
        VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE VLLM_MODEL_REDIRECT_PATH VLLM_TEST_FORCE_LOAD_FORMAT

        request.prompt_token_ids request.prompt_embeds request.prompt_is_token_ids request.mm_features
        request.lora_request request.cache_salt request.resumable request.block_hasher request.block_hashes
        request.pooling_params lora_request.lora_name lora_request.lora_path lora_request.lora_int_id
    """,
    Effect.HARMLESS: """
        aggregate_engine_logging all2all_backend allow_deprecated_quantization allowed_local_media_path
        allowed_media_domains checkpoint_prepare_on_startup collect_detailed_traces
        cudagraph_metrics custom_histogram_buckets device_ids disable_cascade_attn disable_chunked_mm_input
        disable_custom_all_reduce disable_log_stats disable_nccl_for_dp_synchronization distributed_executor_backend
        download_dir dp_sync_interval ec_events_config ec_manager_config elastic_ep_max_dp_size
        enable_batch_sharded_sampling enable_chunked_prefill enable_cumem_allocator enable_dbo enable_elastic_ep
        enable_ep_weight_filter enable_eplb enable_expert_parallel enable_extensible_kv_cache enable_fault_tolerance
        enable_flashinfer_autotune enable_hc_sp enable_layerwise_nvtx_tracing enable_log_requests
        enable_logging_iteration_details enable_lora enable_mamba_cache_stochastic_rounding
        enable_mamba_shared_prefix_checkpoint enable_mfu_metrics enable_mm_embeds enable_mm_processor_stats
        enable_nccl_comm_suspend enable_prefill_hold enable_prompt_embeds enable_shm_tensor_arena enable_sleep_mode
        enable_trace_replay encoder_cache_size enforce_eager engram_config eplb_config expert_placement_strategy
        fail_on_environ_validation fault_tolerance_config fully_sharded_loras gdn_prefill_backend generation_config
        gpu_memory_utilization hf_token ignore_patterns interleave_mm_strings io_processor_plugin ir_op_priority
        kda_decode_backend kda_prefill_backend kernel_config kv_cache_memory_bytes kv_events_config language_model_only
        limit_mm_per_prompt linear_backend log_config_file log_level logging_config logits_processors logprobs_mode
        lora_split_k_reduction mamba_backend mamba_cache_philox_rounds mamba_config mamba_prefill_backend
        mamba_ssu_algorithm masked_token_ids master_addr master_port max_async_kv_loads_per_step max_cpu_loras
        max_expert_lora_rank max_logprobs max_lora_cls_labels max_lora_rank max_loras max_parallel_loading_workers
        mm_encoder_attn_backend mm_encoder_only mm_encoder_tp_mode mm_ipc_gpu_memory_gb mm_processor_device
        mm_tensor_ipc model_share_config moe_backend monokernel nnodes node_rank num_gpu_blocks_override
        optimization_level otlp_traces_endpoint override_generation_config per_request_spec_decode_metrics
        performance_mode pp_microbatch_min_tokens prefill_schedule_interval prefix_cache_retention_interval
        profiler_config pt_load_map_location ray_workers_use_nsight release_weight_page_cache renderer_num_workers
        return_sampling_mask scheduler_cls scheduler_reserve_full_isl scheduling_policy seed served_model_name
        show_hidden_metrics_for_version shuffle_safetensors_files shutdown_timeout skip_mm_profiling skip_tokenizer_init
        sparse_indexer_topk_backend specialize_active_lora stream_interval structured_outputs_config tokenizer_mode
        tokens_only ubatch_size use_fp64_gumbel use_tqdm_on_load watchdog_config watermark watermark_config
        weight_transfer_config data_parallel_* dcp_* dbo_* numa_bind* offload_* cpu_offload_*
        safetensors_* sleep_* max_num_* *_timeout_seconds cache_aware_admission_* prefill_hold_* jit_monitor_*
        kv_cache_metrics* mm_processor_cache_* mm_shm_cache_* mm_encoder_fp8_scale_save_* *cudagraph_capture_size*
        long_prefill_token_threshold* reasoning_* _api_process_* async_scheduling*

        compilation_config.* ec_transfer_config.* attention_config.minimax_m3_msa_decode_backend
        attention_config.flash_attn_version attention_config.flash_attn_max_num_splits_for_cuda_graph
        attention_config.tokenspeed_mla_min_split_kv attention_config.tq_max_kv_splits_for_cuda_graph
        attention_config.use_trtllm_attention attention_config.mla_prefill_backend
        attention_config.indexer_sparse_logits attention_config.sparse_mla_force_mqa
        attention_config.sparse_mla_prefill_workspace_factor attention_config.flex_attn_block_m
        attention_config.flex_attn_block_n attention_config.flex_attn_q_block_size
        attention_config.flex_attn_kv_block_size attention_config.trtllm_ragged_backend
        attention_config.indexer_tp_shard_min_rows attention_config.minimax_m3_indexer_cp
        attention_config.indexer_decode_cp attention_config.sparse_mla_shard_q
        attention_config.sparse_mla_shard_q_min_tokens attention_config.sparse_mla_shard_q_mode
        attention_config.flashinfer_paged_backend model_loader_extra_config.concurrency
        model_loader_extra_config.distributed model_loader_extra_config.memory_limit
        model_loader_extra_config.enable_multithread_load model_loader_extra_config.num_threads
        model_loader_extra_config.enable_weights_track

        CMAKE_BUILD_TYPE CUDA_HOME CUDA_VISIBLE_DEVICES FORCE_COLOR LD_LIBRARY_PATH LOCAL_RANK MAX_JOBS NO_COLOR
        NVCC_THREADS VERBOSE VLLM_ADAPTIVE_VERIFICATION_PROFILE_CONTEXT_LEN VLLM_ALLOW_INSECURE_SERIALIZATION
        VLLM_ALLOW_LONG_MAX_MODEL_LEN VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_API_KEY VLLM_BEAM_ALWAYS_CONSTRAIN_OUTPUT
        VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER VLLM_CACHE_ROOT VLLM_COMPILE_CACHE_SAVE_FORMAT VLLM_COMPILE_ON_ONE_RANK
        VLLM_COMPUTE_NANS_IN_LOGITS VLLM_CONFIDENTIAL_COMPUTE VLLM_CONFIGURE_LOGGING VLLM_CONFIG_ROOT
        VLLM_CPU_ATTN_SPLIT_KV VLLM_CPU_CI_ENV VLLM_CPU_KVCACHE_SPACE VLLM_CPU_NUM_OF_RESERVED_CPU
        VLLM_CPU_OMP_THREADS_BIND VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME VLLM_CUDA_COMPATIBILITY_PATH VLLM_DBO_COMM_SMS
        VLLM_DCP_Q_REPLICATE VLLM_DEEPEP_BUFFER_SIZE_MB VLLM_DEEPEP_HIGH_THROUGHPUT_FORCE_INTRA_NODE
        VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL VLLM_DEEP_GEMM_WARMUP VLLM_DISABLED_KERNELS VLLM_DISABLE_COMPILE_CACHE
        VLLM_DISABLE_DSV4_MEGAMOE_SHARED_EXPERT_FUSION VLLM_DISABLE_LOG_LOGO VLLM_DISABLE_PYNCCL
        VLLM_DISABLE_REQUEST_ID_RANDOMIZATION VLLM_DISABLE_SHARED_EXPERTS_STREAM VLLM_DISTRIBUTED_USE_SPLIT_GROUP
        VLLM_DOCKER_BUILD_CONTEXT VLLM_DO_NOT_TRACK VLLM_DSV41_EXPERT_COUNTS VLLM_ENABLE_COHERE_API
        VLLM_ENABLE_CUDAGRAPH_GC VLLM_ENABLE_CUDA_COMPATIBILITY VLLM_ENABLE_FLA_PACKED_RECURRENT_DECODE
        VLLM_ENABLE_GEMM_RS VLLM_ENABLE_HPC_OPS VLLM_ENABLE_PREGRAD_PASSES VLLM_ENABLE_RESPONSES_API_STORE
        VLLM_ENABLE_STARTUP_PLAN VLLM_ENABLE_V1_MULTIPROCESSING VLLM_ENFORCE_STRICT_TOOL_CALLING
        VLLM_FASTSAFETENSORS_QUEUE_SIZE VLLM_FLASHINFER_ALLREDUCE_BACKEND
        VLLM_FLASHINFER_CUTEDSL_MOE_LOCALIZE_FREE_FULL_WEIGHTS VLLM_FLASHINFER_CUTEDSL_MOE_LOCALIZE_MEMSET_OVERLAP
        VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE VLLM_FORCE_AOT_LOAD VLLM_GC_DEBUG VLLM_GDN_DECODE_KERNEL
        VLLM_GPU_NIC_PCIE_MAPPING VLLM_GPU_SYNC_CHECK VLLM_HAS_FLASHINFER_CUBIN VLLM_HOST_IP
        VLLM_HTTP_MAX_REQUEST_BODY_SIZE VLLM_HTTP_TIMEOUT_KEEP_ALIVE VLLM_HUMMING_MOE_GEMM_TYPE VLLM_IMAGE_TAG
        VLLM_KEEP_ALIVE_ON_ENGINE_DEATH VLLM_KIMI_K3_AUX_ATTN_RES_STREAM VLLM_KIMI_K3_GEMM_AR VLLM_KIMI_K3_HYBRID_EP_MOE
        VLLM_KIMI_K3_LOW_LATENCY_DECODE VLLM_KIMI_K3_SHARD_SP_SHARED_EXPERT VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES
        VLLM_KV_OFFLOAD_MAX_BATCH_DESCRIPTORS VLLM_LOOPBACK_IP VLLM_LORA_DISABLE_PDL VLLM_LORA_ENABLE_DUAL_STREAM
        VLLM_MAIN_CUDA_VERSION VLLM_MARLIN_USE_ATOMIC_ADD VLLM_MAX_BAD_WORDS_TOTAL_TOKENS VLLM_MAX_COMPLETION_PROMPTS
        VLLM_MAX_EMBED_DECODE_BYTES VLLM_MAX_IMAGE_PIXELS VLLM_MAX_NUM_BAD_WORDS VLLM_MAX_N_SEQUENCES
        VLLM_MAX_TOKENIZE_TOKENS VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE VLLM_MEDIA_FETCH_MAX_RETRIES
        VLLM_MEDIA_LOADING_THREAD_COUNT VLLM_MEDIA_URL_ALLOW_REDIRECTS VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS
        VLLM_MOE_LOCALIZE_BACKFILL VLLM_MOE_SKIP_PADDING VLLM_MOE_USE_DEEP_GEMM
        VLLM_MORI_DISPATCH_INTER_KERNEL_SWITCH_THRESHOLD VLLM_MORI_EP_V2 VLLM_MQ_MAX_CHUNK_BYTES_MB
        VLLM_MSGPACK_ZERO_COPY_THRESHOLD VLLM_MXFP4_EMULATION_DEQUANT_AT_LOAD VLLM_MXFP8_EMULATION_DEQUANT_AT_LOAD
        VLLM_NCCL_INCLUDE_PATH VLLM_NIC_SELECTION_VARS VLLM_NO_USAGE_STATS VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME
        VLLM_PATTERN_MATCH_DEBUG VLLM_PLUGINS VLLM_PORT VLLM_PP_TRANSPORT VLLM_PROCESS_NAME_PREFIX
        VLLM_RAISE_ON_LOGIT_NANS VLLM_RANDOMIZE_DP_DUMMY_INPUTS VLLM_RELOAD_MODE VLLM_REPLICATE_EMBED
        VLLM_REQUEST_BODY_LOG_LEVEL VLLM_RINGBUFFER_WARNING_INTERVAL VLLM_ROCM_AITER_MEGA_MOE_FUSE_SHARED_EXPERTS
        VLLM_ROCM_AITER_MLA_ASM_PADDING VLLM_ROCM_AITER_MLA_DCP_VERIFY VLLM_ROCM_AITER_MOE_DISPATCH_POLICY
        VLLM_ROCM_ENGRAM_HIP_VMM VLLM_ROCM_FP8_MFMA_PAGE_ATTN VLLM_ROCM_FP8_PADDING VLLM_ROCM_MOE_PADDING
        VLLM_ROCM_MONO_DECODE VLLM_ROCM_MUSE_MOE_REDUCE_DTYPE VLLM_ROCM_PARALLEL_INDEX_TOPK
        VLLM_ROCM_QUICK_REDUCE_CAST_BF16_TO_FP16 VLLM_ROCM_QUICK_REDUCE_MAX_SIZE_BYTES_MB
        VLLM_ROCM_QUICK_REDUCE_MIN_SIZE_BYTES_MB VLLM_ROCM_QUICK_REDUCE_QUANTIZATION_MIN_SIZE_KB
        VLLM_ROCM_SLEEP_MEM_CHUNK_SIZE VLLM_ROCM_USE_AITER VLLM_ROCM_USE_AITER_CUSTOM_AR
        VLLM_ROCM_USE_AITER_FLYDSL_SPARSE_MLA VLLM_ROCM_USE_AITER_FP4BMM VLLM_ROCM_USE_AITER_FP4_ASM_GEMM
        VLLM_ROCM_USE_AITER_FP8BMM VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS VLLM_ROCM_USE_AITER_LINEAR
        VLLM_ROCM_USE_AITER_LINEAR_HIPBMM VLLM_ROCM_USE_AITER_MHA VLLM_ROCM_USE_AITER_MLA VLLM_ROCM_USE_AITER_MOE
        VLLM_ROCM_USE_AITER_RMSNORM VLLM_ROCM_USE_AITER_TRITON_GEMM VLLM_ROCM_USE_AITER_TRITON_ROPE
        VLLM_ROCM_USE_AITER_TRITON_SPARSE_MLA VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION VLLM_ROCM_USE_SKINNY_GEMM
        VLLM_ROCM_VIT_FP8_PAD_HEAD_DIM VLLM_RPC_BASE_PATH VLLM_RUST_FRONTEND_PATH VLLM_SERVER_DEV_MODE
        VLLM_SKINNY_GEMM_MAX_WEIGHT_BYTES VLLM_SKIP_MODEL_NAME_VALIDATION VLLM_SKIP_P2P_CHECK
        VLLM_SKIP_PRECOMPILED_VERSION_SUFFIX VLLM_SKIP_VERSION_SUFFIX VLLM_SPARSE_INDEXER_MAX_DECODE_LOGITS_MB
        VLLM_SPARSE_INDEXER_MAX_LOGITS_MB VLLM_STEP5_SHARD_SP_SHARED_EXPERT VLLM_STRICT_QUANT_SCHEME
        VLLM_SYSTEM_START_DATE VLLM_TARGET_DEVICE VLLM_TOOL_JSON_ERROR_AUTOMATIC_RETRY VLLM_TPU_USING_PATHWAYS
        VLLM_TRACE_FUNCTION VLLM_TRITON_FORCE_FIRST_CONFIG VLLM_TRITON_JIT_WARMUP_NUM_THREADS VLLM_TRITON_USE_TD
        VLLM_TUNED_CONFIG_FOLDER VLLM_USE_AOT_COMPILE VLLM_USE_BREAKABLE_CUDAGRAPH VLLM_USE_BYTECODE_HOOK
        VLLM_USE_DEEP_GEMM VLLM_USE_DEEP_GEMM_E8M0 VLLM_USE_DEEP_GEMM_TMA_ALIGNED_SCALES
        VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT VLLM_USE_FASTOKENS VLLM_USE_FLASHINFER_MOE_INT4 VLLM_USE_FLASHINFER_SAMPLER
        VLLM_USE_FUSED_MOE_GROUPED_TOPK VLLM_USE_FUSED_MQA_TOPK VLLM_USE_HW_AGNOSTIC VLLM_USE_LAYERNAME
        VLLM_USE_LOCALITY_DOMAINS VLLM_USE_MEGA_AOT_ARTIFACT VLLM_USE_MODELSCOPE VLLM_USE_NCCL_SYMM_MEM
        VLLM_USE_OINK_OPS VLLM_USE_RUST_BENCH VLLM_USE_RUST_FRONTEND VLLM_USE_SIMPLE_KV_OFFLOAD VLLM_USE_SPINLOOP_EXT
        VLLM_USE_STANDALONE_COMPILE VLLM_USE_TRITON_AWQ VLLM_USE_V2_MODEL_RUNNER VLLM_V1_OUTPUT_PROC_CHUNK_SIZE
        VLLM_V1_USE_OUTLINES_CACHE VLLM_WORKER_MULTIPROC_METHOD VLLM_WSL2_ENABLE_PIN_MEMORY VLLM_XGRAMMAR_CACHE_MB
        VLLM_XPU_FORCE_N_CONTIG_WEIGHT VLLM_XPU_INC_WNA16_BACKEND VLLM_XPU_PP_MICROBATCH VLLM_XPU_SUPPORT_FP8_QUERY
        VLLM_XPU_USE_SAMPLER_KERNEL VLLM_ZENTORCH_WEIGHT_PREPACK AZURE_* S3_* MOONCAKE_* VLLM_MOONCAKE_* VLLM_NIXL_*
        VLLM_P2P_* VLLM_EC_SIDE_CHANNEL_* VLLM_LOGGING_* VLLM_LOG_* VLLM_DEBUG_* VLLM_BUILD_* VLLM_USAGE_* VLLM_RAY_*
        VLLM_USE_RAY_* VLLM_DP_* VLLM_XLA_* VLLM_MEDIA_CACHE* VLLM_ASSETS_CACHE* VLLM_LORA_RESOLVER_* VLLM_GPT_OSS_*
        VLLM_ELASTIC_EP_* VLLM_WEIGHT_OFFLOADING_* VLLM_FLASHINFER_AUTOTUNE_* VLLM_ALLREDUCE_USE_* VLLM_USE_DIRECT_DCP_*
        VLLM_ENABLE_INDUCTOR_* VLLM_CHAT_TEMPLATE_* VLLM_USE_PRECOMPILED* VLLM_MAX_AUDIO_* VLLM_MAX_MEDIA_*
        VLLM_MAX_STOP_* VLLM_DEEPEP_V2_* *_TIMEOUT *_TIMEOUT_S *_TIMEOUT_SECONDS *_SO_PATH *_FOR_PROFILING
        *_TOKEN_THRESHOLD *_MIN_TOKENS

        request.request_id request.sampling_params request.client_index request.arrival_time request.priority
        request.trace_headers request.session_id request.reasoning_ended request.reasoning_parser_kwargs
        request.abort_immediately request.kv_hints lora_request.base_model_name lora_request.load_inplace
        pooling_params.use_activation pooling_params.dimensions pooling_params.step_tag_id
        pooling_params.returned_token_ids pooling_params.task pooling_params.requires_token_ids
        pooling_params.skip_reading_prefix_cache pooling_params.late_interaction_params pooling_params.output_kind
        pooling_params.late_chunking_params
    """,
}
