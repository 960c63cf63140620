"""SGLang's own tree, allocators and KV pools under a stand-in for its scheduler. Each rank is a thread.

The forward pass writes KV that follows from the tokens, the layer and the head, and checks every value that it reads.
This module can be imported only in SGLang's environment.
"""

import copy
import itertools
import threading
import time
import zlib
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.mem_cache.registry import TreeCacheBuildContext, default_radix_cache_factory
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams

from mooncake_conn.settings import Settings
from mooncake_conn_plugins.sglang.attachment import attach
from mooncake_conn_plugins.sglang.membership import Membership

PAGE = 16
WINDOW = 40
NUM_SLOTS = 64 * PAGE
HEAD_SIZE = 8
TIMEOUT_SECONDS = 120


@dataclass
class Options:
    checkpoint: object
    settings: dict
    kind: str = "plain"  # Or "window", "mla", "hnd" or "subclass".
    tp: int = 1
    num_heads: int = 4
    arguments: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    load_start_ns: int | None = None


class ThreadRanks:
    """The plugin's `Ranks`, between threads."""

    def __init__(self, rank, values, barrier):
        self.rank = rank
        self.size = len(values)
        self.is_leader = rank == 0
        self._values = values
        self._barrier = barrier

    def gather(self, value):
        self._values[self.rank] = copy.deepcopy(value)
        self._barrier.wait()
        values = copy.deepcopy(self._values)
        self._barrier.wait()
        return values

    def from_leader(self, value):
        return self.gather(value)[0]

    def all_reduce(self, tensor, operation):
        stacked = torch.stack(self.gather(tensor))
        tensor.copy_(stacked.amin(0) if operation == torch.distributed.ReduceOp.MIN else stacked.amax(0))


class Rank:
    def __init__(self, options, ranks):
        self._ranks = ranks
        self._is_latent = options.kind == "mla"
        heads_of_rank = max(options.num_heads // options.tp, 1)
        first_head = ranks.rank * options.num_heads // options.tp
        self._heads = [0] if self._is_latent else range(first_head, first_head + heads_of_rank)
        self._pool, self._allocator = _make_pool(options.kind, heads_of_rank)
        self.tree = _make_tree(self._allocator, has_window=options.kind == "window")
        self.tree._all_reduce_attn_groups = ranks.all_reduce
        arguments = get_context().resolved_server_args_dict() | {"page_size": PAGE} | options.arguments
        self.membership = Membership(Settings.parse(options.settings), arguments, ranks, metrics=None)
        self.runner = _make_runner(options)
        self.updater = _make_updater(self, options.config.get("missing_method"))
        load_start_ns = options.load_start_ns or time.time_ns()
        attach(self.tree, self.runner, type(self.updater), arguments, self.membership, load_start_ns)

    def new_request(self, request_id, prompt, **fields):
        return Req(request_id, "", array("q", prompt), SamplingParams(max_new_tokens=1), **fields)

    def queue(self, request):
        """Waits until the request may run. Returns how many tokens came from the pool."""
        if self.tree.linker:
            self.tree.linker.prefetch(request)
        while self.tree.linker and not self._is_ready(request):
            time.sleep(0.001)
        return self.tree.prefetch_loaded_tokens_by_reqid.pop(request.cache_request_handle, 0)

    def serve(self, request_id, prompt, *, output=(), chunk=NUM_SLOTS, edit=None, **fields):
        tree = self.tree
        request = self.new_request(request_id, prompt, **fields)
        if edit:
            edit(request)
        num_loaded = self.queue(request)
        request.init_next_round_input(tree)
        request.lock = tree.lock(request.last_node)
        tokens = [*prompt, *output]
        seeds = list(itertools.accumulate(tokens, _chain, initial=zlib.crc32(repr(fields).encode())))[1:]
        rows = tree.req_to_token_pool
        row = rows.req_to_token[rows.alloc([request])[0]]
        start = request.prefix_len
        row[:start] = tree.path_device_indices(request.last_node)
        self._check(row[:start], seeds[:start])
        for end in [*range(start + chunk, len(prompt), chunk), len(tokens)]:
            row[start:end] = self._allocate(end - start)
            self._write(row[start:end], seeds[start:end])
            request.kv.set_row_len(end)
            if end < len(tokens):
                tree.checkpoint(request, up_to=end)
            start = end
        request.output_ids.extend(output)
        request.multimodal_inputs = None  # As SGLang's scheduler does.
        release_kv_cache(request, tree, checkpoint=True)
        return num_loaded

    def settle(self):
        while self.tree.linker and (self.tree.linker.pending_offloads or self.tree.linker.prefetches):
            self.tree.check_hicache_events()
            time.sleep(0.001)

    def flush(self):
        self.settle()
        self.tree.reset()
        self._allocator.clear()
        for buffer, _, _ in self._buffers():
            buffer.fill_(-1)

    def close(self):
        self.tree.release_host_resources()
        self.membership.client.close()

    def _is_ready(self, request):
        self.tree.check_hicache_events()
        return self.tree.check_prefetch_progress(request.cache_request_handle)

    def _allocate(self, count):
        whole = -(-count // PAGE) * PAGE
        if not isinstance(self._pool, SWAKVPool):
            return self._allocator.alloc(whole)[:count]
        slots = self._allocator.full_attn_allocator.alloc(whole)
        self._allocator.set_full_to_swa_mapping(slots, self._allocator.swa_attn_allocator.alloc(whole))
        return slots[:count]

    def _buffers(self):
        """Yields each tensor, its number, and whether it has a window."""
        has_window = isinstance(self._pool, SWAKVPool)
        pools = [self._pool.full_kv_pool, self._pool.swa_kv_pool] if has_window else [self._pool]
        for index, pool in enumerate(pools):
            for number, buffer in enumerate(pool.kv_buffer if self._is_latent else pool.k_buffer + pool.v_buffer):
                if buffer.ndim == 3:
                    yield buffer, 10 * index + number, index == 1

    def _values(self, seeds, number, size):
        tokens = torch.tensor(seeds, dtype=torch.int64)[:, None, None]
        heads = torch.tensor(list(self._heads))[None, :, None]
        return ((tokens + 7919 * number + 104729 * heads + torch.arange(size)) % (1 << 24)).float()

    def _write(self, slots, seeds):
        for buffer, number, has_window in self._buffers():
            places = self._pool.full_to_swa_index_mapping[slots] if has_window else slots
            buffer[places] = self._values(seeds, number, buffer.shape[2])

    def _check(self, slots, seeds):
        for buffer, number, has_window in self._buffers():
            places = self._pool.full_to_swa_index_mapping[slots[-WINDOW:]] if has_window else slots
            expected = self._values(seeds[len(seeds) - len(places) :], number, buffer.shape[2])
            assert torch.equal(buffer[places], expected), f"rank {self._ranks.rank} read wrong KV"


class Engine:
    def __init__(self, options):
        self._threads = ThreadPoolExecutor(options.tp)
        self._request_ids = map(str, itertools.count())
        self._barrier = threading.Barrier(options.tp, timeout=TIMEOUT_SECONDS)
        values = [None] * options.tp
        self.ranks = range(options.tp)
        self.ranks = self.on_all(lambda rank: Rank(options, ThreadRanks(rank, values, self._barrier)))
        self._counts = {}

    def on_all(self, action):
        def run(rank):
            try:
                return action(rank)
            except threading.BrokenBarrierError:
                return None  # Another rank has the cause.
            except BaseException:
                self._barrier.abort()
                raise

        results = list(self._threads.map(run, self.ranks))
        assert not self._barrier.broken, "the ranks fell out of step"
        return results

    def serve(self, prompt, *, settle=True, **options):
        request_id = next(self._request_ids)
        (num_loaded,) = set(self.on_all(lambda rank: rank.serve(request_id, prompt, **options)))
        if settle:
            self.on_all(Rank.settle)
        return num_loaded

    def hit(self, prompt, **options):
        """Serves a prompt with SGLang's own cache empty. Returns the tokens from the pool, as both sides count them."""
        self.on_all(Rank.flush)
        before = self.count("hit_tokens")
        num_loaded = self.serve(prompt, **options)
        assert self.count("hit_tokens") - before == num_loaded
        return num_loaded

    def count(self, name):
        stats = self.ranks[0].membership.client.take_stats() or {"counters": {}}
        for key, amount in stats["counters"].items():
            self._counts[key] = self._counts.get(key, 0) + amount
        return self._counts.get(name, 0)

    def update(self, method, **request):
        return self.on_all(lambda rank: getattr(rank.updater, method)(SimpleNamespace(**request)))

    def close(self):
        for rank in self.ranks:
            rank.close()
        self._threads.shutdown()


def _chain(seed, token):
    return zlib.crc32(token.to_bytes(4, "little"), seed)


class OtherPool(memory_pool.MHATokenToKVPool):
    """A pool that a later release might add, with more state than its parent."""


def _make_pool(kind, num_heads):
    common = {"size": NUM_SLOTS, "page_size": PAGE, "dtype": torch.float32, "device": "cpu"}
    heads = {"head_num": num_heads, "head_dim": HEAD_SIZE, "enable_memory_saver": False}
    if kind == "window":
        layers = {"swa_attention_layer_ids": [0, 2], "full_attention_layer_ids": [1]}
        pool = SWAKVPool(size_swa=NUM_SLOTS, **layers, **heads, **common)
        allocator = SWATokenToKVPoolAllocator(size_swa=NUM_SLOTS, kvcache=pool, need_sort=False, **common)
        allocator.swa_attn_allocator.alloc(3 * PAGE)  # So that a window's slots are not those of the full layers.
        return pool, allocator
    if kind == "mla":
        sizes = {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "enable_memory_saver": False}
        pool = memory_pool.MLATokenToKVPool(layer_num=2, **sizes, **common)
    else:
        pool_class = OtherPool if kind == "subclass" else memory_pool.MHATokenToKVPool
        pool = pool_class(layer_num=2, kv_cache_layout="hnd" if kind == "hnd" else None, **heads, **common)
    return pool, PagedTokenToKVPoolAllocator(kvcache=pool, need_sort=False, **common)


def _make_tree(allocator, *, has_window):
    rows = memory_pool.ReqToTokenPool(4, NUM_SLOTS, "cpu", enable_memory_saver=False)
    params = CacheInitParams(False, rows, allocator, PAGE, sliding_window_size=WINDOW if has_window else None)
    unused = dict.fromkeys(["server_args", "tp_worker", "model_config", "tp_size", "tp_rank", "tp_group"])
    flags = dict.fromkeys(["is_hybrid_ssm", "enable_hierarchical_cache", "disable_radix_cache"], False)
    context = TreeCacheBuildContext(params=params, is_hybrid_swa=has_window, **flags, **unused)
    return default_radix_cache_factory(context)


def _make_runner(options):
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.zeros(256, 256), requires_grad=False)
    model.total_num_kv_heads = options.num_heads
    model.attention = RadixAttention(options.num_heads, HEAD_SIZE, 1.0, options.num_heads, layer_id=0)
    config = {"model_path": str(options.checkpoint), "revision": None, "dtype": torch.float32, "quantization": None}
    config |= {"is_encoder_decoder": False, "is_generation": True, "hf_text_config": SimpleNamespace()}
    config |= {"hf_config": SimpleNamespace(to_dict=dict)} | options.config
    return SimpleNamespace(
        model=model,
        model_config=SimpleNamespace(**config),
        load_config=LoadConfig(),
        loader=config.get("loader") or DefaultModelLoader(LoadConfig()),
        page_size=PAGE,
        prefill_attention_backend_str="torch_native",
        decode_attention_backend_str="torch_native",
    )


def _make_updater(rank, missing_method):
    """Returns an object with the methods of SGLang's manager. They load nothing."""

    def succeed(self, request):
        if getattr(request, "model_path", None):
            rank.runner.model_config.model_path = request.model_path
        if getattr(request, "flush_cache", False):
            rank.flush()
        return SimpleNamespace(success=getattr(request, "failing_rank", None) != rank.membership.ranks.rank)

    names = [name for name, value in vars(SchedulerWeightUpdaterManager).items() if callable(value)]
    return type("Updater", (), {name: succeed for name in names if name[0] != "_" and name != missing_method})()
