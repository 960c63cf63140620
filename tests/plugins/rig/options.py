"""What a test can choose about an engine."""

from collections.abc import Callable
from dataclasses import dataclass, field

from vllm.v1.kv_cache_layout import KVCacheLayout

LAYOUTS = [layout.name for layout in KVCacheLayout]


@dataclass(frozen=True)
class Layer:
    kind: str = "full"  # or "mla", "sliding", "chunked", "recurrent", "draft", "ring", "replay"
    head_size: int = 8
    blocks: int = 1  # its block size, in the engine's blocks
    chunk_alignment: int = 1  # of a recurrent layer's prefill steps, as under batch invariance from 0.36 on
    padding_bytes: int = 0  # after each page
    shares: int | None = None  # the index of the layer whose KV it reads


FULL, MLA, SLIDING, RECURRENT = Layer(), Layer("mla", head_size=24), Layer("sliding"), Layer("recurrent")

SHAPES = {
    "full": (FULL, FULL),
    "mla": (MLA, MLA),
    "sliding": (SLIDING, FULL, SLIDING, FULL),
    "chunked": (Layer("chunked"), FULL),
    "hybrid": (RECURRENT, FULL, RECURRENT, FULL),
    "recurrent": (RECURRENT, RECURRENT),
    "mixed_blocks": (SLIDING, Layer(head_size=4, blocks=2)) * 2,
    "mixed_heads": (FULL, Layer(head_size=16)),
    "padded": (Layer(padding_bytes=64),) * 2,
    "shared_kv": (FULL, FULL, FULL, Layer(shares=2)),
}


@dataclass(frozen=True)
class Options:
    # A name, a class, None, or the fields of a KVTransferConfig (see `multi_connector`).
    connector: str | type | dict | None = "MooncakeShmConnector"
    settings: dict = field(default_factory=dict)  # kv_connector_extra_config
    role: str = "kv_both"

    shape: str | tuple[Layer, ...] = "full"
    weights: int = 0  # seeds the checkpoint and the KV
    kv_heads: int = 4  # of the whole model
    window: int = 32
    dtype: str = "float16"
    cache_dtype: str = "auto"
    kv_scale: float = 1.0
    backend: str = "FLASH_ATTN"
    layout: str = "LBHNC"
    kernel_block_size: int | None = None
    splits_storage: bool = False  # each layer has a storage of its own, as in the extensible KV cache of 0.34 and 0.35

    tp: int = 1
    pp: int = 1
    dcp: int = 1
    interleave: int = 1  # the tokens in a row that one context parallel rank holds
    hosts: tuple = ()  # each rank's folder, as its MOONCAKE_CONN_DIRECTORY. The scheduler has the first
    async_scheduling: bool = False
    legacy_runner: bool = False  # the V1 model runner of 0.32, which its CPU engine uses
    speculation: str | None = None  # "ngram", "eagle" or "mtp"
    draft_weights: int = 0
    # A drafter's KV depends on the next token. 0.32's own prefix cache can get that wrong at the end of a block, when
    # two prompts part there, so random traffic on 0.32 needs False.
    draft_looks_ahead: bool = True
    lora: bool = False

    block_size: int = 16
    num_blocks: int = 256
    max_batch_tokens: int = 512
    max_seqs: int = 8
    prefix_caching: bool = True
    hash_algorithm: str = "sha256"
    hash_seed: str | None = None  # PYTHONHASHSEED, as this engine sees it
    platform: Callable | None = None  # changes the VllmConfig, as a platform's check_and_update_config may
    engine_args: dict = field(default_factory=dict)  # any other EngineArgs

    def __post_init__(self):
        if self.speculation and self.pp > 1 and not self.async_scheduling:
            raise NotImplementedError("The rig speculates in a pipeline only with async_scheduling.")

    @property
    def layers(self):
        return SHAPES[self.shape] if isinstance(self.shape, str) else self.shape

    @property
    def has_draft_layer(self):
        return self.speculation in ("eagle", "mtp")
