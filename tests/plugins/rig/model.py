"""The checkpoint, its layers and the engine's configuration."""

import json
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import AutoConfig, LlamaConfig
from vllm import ModelRegistry
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, MambaModelConfig
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
from vllm.v1.kv_cache_interface import get_kv_quant_mode

from tests.plugins.rig import versions
from tests.plugins.rig.options import Layer
from tests.plugins.rig.sequence import VOCABULARY_SIZE

NUM_DRAFT_TOKENS = 3
LAYER_TYPES = {"sliding": "sliding_attention", "recurrent": "linear_attention"}


class RigModel(torch.nn.Module):
    """Only inspected. vLLM inspects its own classes in a subprocess, which takes seconds."""

    supports_pp = supports_lora = True
    packed_modules_mapping = embedding_modules = None

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions, intermediate_tensors): ...
    def compute_logits(self, hidden_states): ...
    def make_empty_intermediate_tensors(self, batch_size, dtype, device): ...


for name, traits in {
    "RigForCausalLM": {},
    "RigMediaForCausalLM": {"supports_multimodal": True},
    "EagleRigForCausalLM": {},
    "RigHybridForCausalLM": {"is_hybrid": True},
    "RigRecurrentForCausalLM": {"is_attention_free": True},
}.items():
    ModelRegistry.register_model(name, type(name, (RigModel,), traits))
MODELS_CONFIG_MAP["RigRecurrentForCausalLM"] = MambaModelConfig


class MtpConfig(LlamaConfig):
    model_type = "mtp"


AutoConfig.register("mtp", MtpConfig)


def write_checkpoint(folder, options, layers, weights, model_type="llama"):
    kinds = {layer.kind for layer in layers}
    family = "" if "recurrent" not in kinds else "Hybrid" if len(kinds) > 1 else "Recurrent"
    config = {
        "architectures": [f"Rig{family}ForCausalLM"],
        "model_type": model_type,
        "vocab_size": VOCABULARY_SIZE,
        "max_position_embeddings": 8192,
        "hidden_size": 64,
        "head_dim": layers[0].head_size,
        "num_attention_heads": 8,
        "num_key_value_heads": options.kv_heads,
        "num_hidden_layers": len(layers),
        "layer_types": [LAYER_TYPES.get(layer.kind, "full_attention") for layer in layers],
    }
    if "sliding" in kinds:
        config["sliding_window"] = options.window
    if "mla" in kinds:
        config.update(model_type="deepseek_v2", kv_lora_rank=16, qk_rope_head_dim=8, num_key_value_heads=8)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"weight": np.random.default_rng(weights).random(256, np.float32)}, folder / "model.safetensors")
    return str(folder)


def transfer_fields(connector, settings, role="kv_both"):
    if isinstance(connector, dict):
        return connector
    fields = {"kv_connector": connector, "kv_role": role, "kv_connector_extra_config": settings}
    if isinstance(connector, type):
        fields.update(kv_connector=connector.__name__, kv_connector_module_path=connector.__module__)
    return fields


def make_config(folder, options, executor_class):
    speculation = options.speculation and {"method": options.speculation, "num_speculative_tokens": NUM_DRAFT_TOKENS}
    if options.has_draft_layer:
        model_type = "mtp" if options.speculation == "mtp" else "llama"
        speculation["model"] = write_checkpoint(folder / "draft", options, [Layer()], options.draft_weights, model_type)
    transfer = options.connector and transfer_fields(options.connector, options.settings, options.role)
    arguments = {
        "model": write_checkpoint(folder / "model", options, options.layers, options.weights),
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "enable_prompt_embeds": True,
        "max_model_len": -1,  # all that the blocks can hold
        "distributed_executor_backend": executor_class,
        "kv_transfer_config": transfer and KVTransferConfig(**transfer),
        "speculative_config": speculation,
        "dtype": options.dtype,
        "kv_cache_dtype": options.cache_dtype,
        "tensor_parallel_size": options.tp,
        "pipeline_parallel_size": options.pp,
        "decode_context_parallel_size": options.dcp,
        "cp_kv_cache_interleave_size": options.interleave,
        "async_scheduling": options.async_scheduling,
        "enable_lora": options.lora,
        "block_size": options.block_size,
        "num_gpu_blocks_override": options.num_blocks,
        "enable_chunked_prefill": True,
        "max_num_batched_tokens": options.max_batch_tokens,
        "max_num_seqs": options.max_seqs,
        "enable_prefix_caching": options.prefix_caching,
        "prefix_caching_hash_algo": options.hash_algorithm,
    }
    return EngineArgs(**arguments | options.engine_args).create_engine_config()


class RigBackend:
    @classmethod
    def get_name(cls):
        return cls.name

    @classmethod
    def supports_kv_connector(cls):
        return True


class LayerModule(torch.nn.Module, AttentionLayerBase):
    """One rank's part of a layer, as `static_forward_context` holds it."""

    def __init__(self, index, layer, options, config, tp_rank):
        super().__init__()
        self.layer, self.layer_name = layer, layer_name(index, layer)
        self.kv_sharing_target_layer_name = None if layer.shares is None else layer_name(layer.shares, layer)
        self.sliding_window = options.window if layer.kind in ("sliding", "replay") else None
        self.chunk = 3 * options.block_size if layer.kind == "chunked" else None
        self.is_draft_layer = layer.kind == "draft"
        self.tokens_ahead = int(self.is_draft_layer and options.draft_looks_ahead)
        self.attn_type = "decoder"
        self.kv_cache_dtype = config.cache_config.cache_dtype
        self.impl = SimpleNamespace()
        self.attn_backend = type("RigBackend", (RigBackend,), {"name": options.backend})
        self.register_buffer("_k_scale", torch.tensor(options.kv_scale))
        self.register_buffer("_v_scale", torch.tensor(options.kv_scale))
        self._options = options
        self.context_rank = options.dcp, tp_rank % options.dcp, options.interleave

        num_heads = 1 if layer.kind == "mla" else options.kv_heads
        self.num_kv_heads = max(1, num_heads // options.tp)
        first_head = tp_rank * num_heads // options.tp
        self.global_heads = range(first_head, first_head + self.num_kv_heads)
        if layer.kind == "recurrent":
            self.global_heads = [f"part {tp_rank} of {options.tp}"]

    def get_attn_backend(self):
        return self.attn_backend

    def get_kv_cache_spec(self, config):
        layer, cache = self.layer, config.cache_config
        dtype = kv_cache_dtype_str_to_dtype(cache.cache_dtype, config.model_config)
        is_mla = layer.kind == "mla"
        block_size = self._options.block_size * layer.blocks
        page_bytes = block_size * self.num_kv_heads * layer.head_size * (1 if is_mla else 2) * dtype.itemsize
        if layer.kind == "recurrent":
            return versions.recurrent_cache(
                config,
                layer.chunk_alignment,
                block_size=cache.mamba_block_size,
                shapes=((3, 4 * self.num_kv_heads), (self.num_kv_heads, 4, 4)),
                dtypes=(config.model_config.dtype, torch.float32),
                page_size_padded=page_bytes if config.model_config.is_hybrid else None,
            )
        shape = {"block_size": block_size, "num_kv_heads": self.num_kv_heads, "head_size": layer.head_size}
        if layer.kind == "ring":
            return versions.ring_cache(dtype=dtype, **shape)
        if layer.kind == "replay":
            return versions.replay_cache(self.sliding_window, dtype=dtype, **shape)
        return versions.attention_cache(
            self.sliding_window,
            self.chunk,
            is_mla,
            self.is_draft_layer,
            **shape,
            dtype=dtype,
            kv_quant_mode=get_kv_quant_mode(cache.cache_dtype),
            page_size_padded=page_bytes + layer.padding_bytes if layer.padding_bytes else None,
            **({"max_tp_shards": 1, "cache_dtype_str": cache.cache_dtype} if is_mla else {}),
        )

    get_kv_cache_config = get_kv_cache_spec


def layer_name(index, layer):
    return f"model.layers.{index}.{'mixer' if layer.kind == 'recurrent' else 'self_attn.attn'}"


def make_layers(options, config, pp_rank, tp_rank):
    count = len(options.layers)
    layers = {i: layer for i, layer in enumerate(options.layers) if i * options.pp // count == pp_rank}
    if options.has_draft_layer and pp_rank == options.pp - 1:
        layers[count] = Layer("draft")
    modules = [LayerModule(index, layer, options, config, tp_rank) for index, layer in layers.items()]
    return {module.layer_name: module for module in modules}
