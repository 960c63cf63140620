"""Lets SGLang's wheel, which is built for GPUs, run on a CPU. Each patch is applied once its module is imported."""

import multiprocessing
import os
import sys
from importlib.machinery import PathFinder

_PATCHES = {}
_KEPT = []


def after_import(name):
    return lambda patch: _PATCHES.setdefault(name, patch)


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        patch = _PATCHES.get(name)
        if not patch:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _Finder)

# SGLang spawns its processes, and each then spends many seconds on the same imports.
if os.environ.get("FORK_SGLANGS_PROCESSES"):
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *arguments, **options: None


@after_import("torch")
def declare_torchvision_operators(torch):
    """torchvision's CUDA build cannot load its library beside a CPU torch, and its import needs these two."""
    library = torch.library.Library("torchvision", "FRAGMENT")
    for name in ("nms", "qnms"):
        library.define(f"{name}(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    _KEPT.append(library)


@after_import("sglang.srt.layers.attention.torch_native_backend")
def mend_attention(module):
    backend = module.TorchNativeAttnBackend
    backend._run_sdpa_forward_extend = _with_window_slots(_attend_from_new_tokens)
    backend._run_sdpa_forward_decode = _with_window_slots(backend._run_sdpa_forward_decode)


def _with_window_slots(attend):
    """The backend reads a window's layers at the full layers' slots, which makes SGLang's own hits wrong."""

    def call(self, query, output, k_cache, v_cache, req_to_token, *arguments, **options):
        pool = self.token_to_kv_pool
        window_keys = pool.swa_kv_pool.k_buffer if hasattr(pool, "swa_kv_pool") else []
        if any(k_cache.data_ptr() == keys.data_ptr() for keys in window_keys):
            req_to_token = pool.full_to_swa_index_mapping[req_to_token]
        return attend(self, query, output, k_cache, v_cache, req_to_token, *arguments, **options)

    return call


def _attend_from_new_tokens(self, query, output, k_cache, v_cache, req_to_token, rows, ends, starts, *_, **options):
    """The backend's own prefill also attends from every cached token, so that a hit saves little time."""
    import torch

    offset = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        new = slice(offset, offset + end - start)
        slots = req_to_token[row, :end]
        distances = torch.arange(start, end)[:, None] - torch.arange(end)
        mask = (distances >= 0) & (distances <= (options["sliding_window_size"] or end))
        inputs = [each.transpose(0, 1)[None] for each in (query[new], k_cache[slots], v_cache[slots])]
        result = torch.nn.functional.scaled_dot_product_attention(
            *inputs, attn_mask=mask, scale=options["scaling"], enable_gqa=options["enable_gqa"]
        )
        output[new] = result[0].transpose(0, 1)
        offset = new.stop
    return output


@after_import("sglang.srt.mem_cache.pool_host.mha")
def copy_host_pages_by_indexing(module):
    """For the benchmark's peers. Their host tier is [pages, layers, tokens, heads, size], for keys and for values."""

    def to_device(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
        for host, device in zip(src_ptrs, dst_ptrs, strict=True):
            pages = host[:, layer_id].index_select(0, src_indices[::page_size] // page_size)
            device.index_copy_(0, dst_indices, pages.flatten(0, 1))

    def to_host(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
        num_layers = len(src_ptrs) // 2
        for index, device in enumerate(src_ptrs):
            pages = device[src_indices].unflatten(0, (-1, page_size))
            dst_ptrs[index // num_layers][dst_indices[::page_size] // page_size, index % num_layers] = pages

    allocate = module.MHATokenToKVPoolHost.init_kv_buffer

    def allocate_unpinned(self):
        self.pin_memory = False
        return allocate(self).zero_()  # Resident, as pinned memory would be.

    module.MHATokenToKVPoolHost.init_kv_buffer = allocate_unpinned
    module.transfer_kv_per_layer_direct_pf_lf = to_device
    module.transfer_kv_all_layer_direct_lf_pf = to_host
