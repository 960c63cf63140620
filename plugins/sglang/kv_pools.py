"""SGLang's KV pools as cache groups. Classes and layouts are accepted by name, so that a new one is not shared."""

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.hicache_storage import PoolName

from mooncake_conn.client import Group, GroupLayout

from ..common.errors import UnsupportedError
from ..common.layout import KVLayout, Layer, check_round_trip
from .ranks import Ranks

FULL = 0
WINDOW = 1

_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator")


@dataclass(frozen=True)
class CacheGroup:
    pool_name: Any  # What SGLang's transfers call it.
    stored: GroupLayout
    tensors: KVLayout
    facts: dict[str, Any]


def cache_groups(tree: Any, model: torch.nn.Module, ranks: Ranks) -> dict[int, CacheGroup]:
    """Return the layers with full attention and, if they have a pool of their own, those with a sliding window."""
    allocator = tree.token_to_kv_pool_allocator
    pool = allocator.get_kvcache()
    if _kind(tree) != "UnifiedRadixCache" or _kind(allocator) not in _ALLOCATORS:
        raise _unknown(f"{_kind(pool)} under {_kind(allocator)} and {_kind(tree)}")
    windows = [tree.components[slot] for slot in tree.window_slots()]
    has_window = _kind(pool) == "SWAKVPool"
    if len(windows) != has_window or len(tree.components) != 1 + has_window:
        raise _unknown(f"{_kind(pool)} with {', '.join(slot.name for slot in tree.components)}")
    if not has_window:
        return {FULL: _describe(FULL, PoolName.KV, pool, Group(), model, ranks)}
    window = Group(window=-(-windows[0].sliding_window_size // tree.page_size))
    return {
        FULL: _describe(FULL, PoolName.KV, pool.full_kv_pool, Group(), model, ranks),
        WINDOW: _describe(WINDOW, windows[0].pool_name, pool.swa_kv_pool, window, model, ranks),
    }


def page_ids(slots: torch.Tensor, page_size: int) -> list[int]:
    """Return the pages that these token slots fill."""
    pages = slots.view(-1, page_size)
    ids = pages[:, 0] // page_size
    if not torch.equal(pages, ids[:, None] * page_size + torch.arange(page_size)):
        raise ValueError("Some token slots do not fill whole pages.")
    return ids.tolist()


def _describe(
    group_id: int, pool_name: Any, pool: Any, group: Group, model: torch.nn.Module, ranks: Ranks
) -> CacheGroup:
    buffers = _buffers(pool)
    layers = {name: _paged(buffer, pool.page_size) for name, buffer in buffers.items()}
    heads_of_rank = next(iter(layers.values())).num_heads
    num_shards = 1 if _kind(pool) == "MLATokenToKVPool" else _num_shards(heads_of_rank, model, ranks.size)
    tensors = KVLayout.of(layers, tokens_first=True, rank=ranks.rank, num_ranks=ranks.size, num_shards=num_shards)
    check_round_trip(tensors, layers)
    num_heads = heads_of_rank * num_shards
    facts = {
        "kind": _kind(pool),
        "layers": pool.model_layer_ids,
        "heads": num_heads,
        "head sizes": list(dict.fromkeys(buffer.shape[2] for buffer in buffers.values())),
        "dtype": pool.dtype,
        "window": group.window,
    }
    stored = GroupLayout(group_id, group, {0: tensors.block_bytes}, num_shards, num_heads)
    return CacheGroup(pool_name, stored, tensors, facts)


def _buffers(pool: Any) -> dict[str, torch.Tensor]:
    """Return all of a pool's KV, each tensor as [slots, heads, size]."""
    kind = _kind(pool)
    if kind == "MLATokenToKVPool" and not pool.use_dsa and pool.kv_scale_buffer is None:
        buffers = {f"layer {index}": latent for index, latent in enumerate(pool.kv_buffer)}
    elif kind == "MHATokenToKVPool" and not pool.is_quantized_kv_cache:
        if pool.kv_cache_layout != "nhd":
            raise _unknown(f"{kind} in the layout {pool.kv_cache_layout}")
        buffers = {}
        for index, (keys, values) in enumerate(zip(pool.k_buffer, pool.v_buffer, strict=True)):
            buffers[f"the keys of layer {index}"] = keys
            buffers[f"the values of layer {index}"] = values
    else:
        raise _unknown(f"{kind} of {pool.dtype}")
    if pool.post_capture_active:
        raise UnsupportedError("its KV cache is sized late. Unset SGLANG_ENABLE_POST_CAPTURE_KV_SIZING")
    if not buffers or any(buffer.ndim != 3 or not buffer.numel() for buffer in buffers.values()):
        raise _unknown(f"{kind} with layers that hold no KV")
    return buffers


def _paged(buffer: torch.Tensor, page_size: int) -> Layer:
    num_pages = len(buffer) // page_size
    pages = torch.unflatten(buffer[: num_pages * page_size], 0, (num_pages, page_size))
    return Layer(pages.transpose(1, 2), num_heads=buffer.shape[1], block_bytes=pages[0].nbytes)


def _num_shards(heads_of_rank: int, model: torch.nn.Module, num_ranks: int) -> int:
    """With more ranks than heads, neighbouring ranks hold the same one. If unsure, each rank stores its own."""
    totals = {
        getattr(module, "total_num_kv_heads", num_ranks)
        for module in model.modules()
        if any(isinstance(child, RadixAttention) for child in module.children())
    }
    if heads_of_rank > 1 or len(totals) != 1:
        return num_ranks
    total: int = totals.pop()
    return total if num_ranks % total == 0 else num_ranks


def _kind(value: object) -> str:
    return type(value).__name__


def _unknown(cache: str) -> UnsupportedError:
    return UnsupportedError(
        f"its kind of KV cache ({cache}) cannot be shared. On SGLang, plain attention, sliding windows and MLA can"
    )
