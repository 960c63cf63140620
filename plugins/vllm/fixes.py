"""For each fact of an identity, the option of vLLM that makes two engines agree on it."""

from mooncake_conn.identity import ALGORITHM_FACT, SEED_FACT

HASH_FIXES = "Use --prefix-caching-hash-algo sha256, or give every engine the same PYTHONHASHSEED."

# Messages list differences in this order.
FIXES = {
    "weights": "serve the same checkpoint",
    ALGORITHM_FACT: "use the same --prefix-caching-hash-algo",
    SEED_FACT: "give every engine the same PYTHONHASHSEED, or unset it and use sha256",
    "context parallel size": "use the same --decode-context-parallel-size",
    "context parallel interleaving": "use the same --cp-kv-cache-interleave-size",
    "dtype": "use the same --dtype",
    "block size": "use the same --block-size",
    "KV cache dtype": "use the same --kv-cache-dtype",
    "quantization": "use the same --quantization",
    "load format": "use the same --load-format",
    "vLLM version": "run the same version of vLLM",
    "transformers version": "install the same versions of transformers and of mooncake-conn",
    "model class": "install the same model plugins, and the same version of mooncake-conn",
    "model config": "use the same config.json and --hf-overrides",
    "long rope": "use the same --max-model-len",
    "tensor parallel size": "use the same --tensor-parallel-size, since this model's KV does not split by head",
    "pipeline parallel size": "use the same --pipeline-parallel-size",
    "drafter": "use the same --speculative-config",
    "multimodal": "use the same multimodal settings",
    "media processor": "use the same preprocessor_config.json and processor_config.json",
    "batch invariance": "use the same VLLM_BATCH_INVARIANT",
    "kind of GPU": "use the same kind of GPU, or KV that is neither quantized nor batch invariant",
    "layout": "use the same VLLM_KV_CACHE_LAYOUT",
    "attention": "use the same attention backend on the same kind of device",
}
