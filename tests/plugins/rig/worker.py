"""An executor whose ranks take turns in this process. All that real ranks send or receive goes through pickle."""

import os
import pickle
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager
from types import FunctionType, SimpleNamespace
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.attention.backends.utils import record_kv_cache_layout
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.utils import allocate_kv_cache

from mooncake_conn_plugins.vllm.metadata import ConnectorMetadata, WorkerMetadata
from tests.plugins.rig import versions
from tests.plugins.rig.forward import (
    JUNK,
    AttentionCache,
    Batch,
    Chunk,
    ContextParallelCache,
    Progress,
    RecurrentCache,
    RingCache,
)
from tests.plugins.rig.model import make_layers

NUM_LORA_SLOTS = 16


def sent(message):
    return pickle.loads(pickle.dumps(message))


def in_own_storage(tensor):
    """The same memory, in a storage that spans only this tensor. vLLM makes those through DLPack too."""
    return torch.from_dlpack(tensor.view(torch.uint8)).view(tensor.dtype)


def process_group(rank, size):
    return SimpleNamespace(
        rank=rank, rank_in_group=rank, world_size=size, is_first_rank=rank == 0, is_last_rank=rank == size - 1
    )


class AdapterManager:
    """Has what the plugin reads of vLLM's, with one layer."""

    def __init__(self):
        self.adapters = {}
        self.lora_index_to_id = [None] * NUM_LORA_SLOTS
        self.modules = {"layer": SimpleNamespace(lora_a_stacked=(torch.zeros(NUM_LORA_SLOTS, 4),))}

    def list_adapters(self):
        return dict(self.adapters)


class LoraModel:
    def __init__(self):
        self.loras = {"layer": torch.ones(4)}


class LoraManager:
    def __init__(self):
        self._adapter_manager = AdapterManager()

    # The plugin trusts only a loader that is defined in vLLM.
    _load_adapter = FunctionType((lambda *_: LoraModel()).__code__, {"__name__": "vllm.rig", "LoraModel": LoraModel})

    def add_adapter(self, lora_request):
        manager, number = self._adapter_manager, lora_request.lora_int_id
        manager.adapters[number] = self._load_adapter(lora_request)
        manager.lora_index_to_id[number % NUM_LORA_SLOTS] = number


class ModelRunner:
    def __init__(self):
        self.lora_manager = LoraManager()


class Model(torch.nn.Linear):
    """Only watched for changes. The forward pass takes its weights from the engine's `sequences`."""

    def __init__(self):
        super().__init__(256, 256)
        torch.nn.init.normal_(self.weight, generator=torch.Generator().manual_seed(0))
        torch.nn.init.zeros_(self.bias)


class Worker:
    """One rank: its `connector`, its `kv_caches` by layer name, and its own copy of the `config`."""

    def __init__(self, config, options, rank, sequences):
        self.config, self.options, self.rank, self.sequences = sent(config), options, rank, sequences
        self.config.parallel_config.rank = rank
        self.pp_rank, self.tp_rank = divmod(rank, options.tp)
        self.local_rank = options.hosts[:rank].count(options.hosts[rank]) if options.hosts else rank
        self.is_last_stage = self.pp_rank == options.pp - 1
        self.has_drafter = bool(options.speculation) and self.is_last_stage
        self.layers = make_layers(options, self.config, self.pp_rank, self.tp_rank)
        self.config.compilation_config.static_forward_context.update(self.layers)
        self.run_step = versions.step_function(config)
        self.connector = None
        self.requests = {}
        self.model = Model()
        self.model_runner = ModelRunner()

    def get_model(self):
        return self.model

    def get_draft_model(self): ...
    def sleep(self, level=1): ...
    def wake_up(self, tags=None): ...
    def discard(self, tags): ...
    def synchronize_device(self): ...
    def reset_mm_cache(self): ...
    def reset_encoder_cache(self): ...

    def checkpoint_prepare(self):
        self.connector.checkpoint_prepare()

    def checkpoint_restore(self, engine_id):
        self.connector.checkpoint_restore()

    def apply_model(self, function):
        return function(self.model)

    def as_transfer_group(self):
        return mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector)

    @contextmanager
    def as_rank(self):
        options = self.options
        groups = {
            "_TP": process_group(self.tp_rank, options.tp),
            "_PP": process_group(self.pp_rank, options.pp),
            "_WORLD": process_group(self.rank, options.tp * options.pp),
            "_DCP": process_group(self.tp_rank % options.dcp, options.dcp),
            "_PCP": process_group(0, 1),
        }
        host = {"MOONCAKE_CONN_DIRECTORY": str(options.hosts[self.rank])} if options.hosts else {}
        with (
            mock.patch.multiple(parallel_state, **groups),
            set_current_vllm_config(self.config),
            mock.patch.dict(os.environ, host),
        ):
            yield

    # What the engine core calls at start-up.

    def get_kv_cache_spec(self):
        owners = {name: layer for name, layer in self.layers.items() if not layer.kv_sharing_target_layer_name}
        return {name: layer.get_kv_cache_spec(self.config) for name, layer in owners.items()}

    get_kv_cache_layer_configs = get_kv_cache_spec

    def get_supported_kv_cache_layouts(self):
        return [self.options.layout]

    def set_kv_cache_layout(self, layout, *_):
        record_kv_cache_layout(self.config.cache_config, layout)

    def determine_available_memory(self):
        return 1 << 40  # num_blocks decides

    def update_max_model_len(self, length):
        self.config.model_config.max_model_len = length

    def initialize_from_config(self, cache_configs):
        cache_config, settings = cache_configs[self.rank], self.config.cache_config
        settings.num_gpu_blocks = cache_config.num_blocks
        settings.hash_block_size = cache_config.hash_block_size
        settings.cache_hit_alignment_tokens = cache_config.cache_hit_alignment_tokens
        with self.as_rank():
            if self.config.kv_transfer_config:
                self.connector = KVConnectorFactory.create_connector(self.config, KVConnectorRole.WORKER, cache_config)
            self.allocate(cache_config)
            with self.as_transfer_group():
                self.hooks = versions.connector_hooks(self.config, cache_config, self.kv_caches)
        if self.connector:
            self.connector.bind_connector_metadata = self.spoil_then_bind

    def allocate(self, cache_config):
        options, groups = self.options, cache_config.kv_cache_groups
        kernel_sizes = [
            options.kernel_block_size
            if options.kernel_block_size and all(self.layers[n].layer.kind != "recurrent" for n in group.layer_names)
            else versions.block_size_of(group)
            for group in groups
        ]
        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        self.kv_caches = allocate_kv_cache(cache_config, torch.device("cpu"), layout, kernel_sizes)
        if options.splits_storage:
            self.kv_caches = {name: in_own_storage(tensor) for name, tensor in self.kv_caches.items()}
        num_blocks, self.caches = cache_config.num_blocks, []
        for index, group in enumerate(groups):
            for name in group.layer_names:
                module = self.layers[name]
                facts = [options.dtype, options.cache_dtype]
                facts += [options.kv_scale] if options.cache_dtype.startswith("fp8") else []
                facts += [options.draft_weights] if module.is_draft_layer else []
                attention = ContextParallelCache if options.dcp > 1 else AttentionCache
                cache_class = {"recurrent": RecurrentCache, "ring": RingCache}.get(module.layer.kind, attention)
                size = versions.block_size_of(group)
                self.caches.append(cache_class(module, self.kv_caches[name], index, size, num_blocks, facts))
        self.fill(range(num_blocks), JUNK)
        for name, module in self.layers.items():
            module.kv_cache = self.kv_caches[name] = self.kv_caches[module.kv_sharing_target_layer_name or name]

    def compile_or_warm_up_model(self):
        return SimpleNamespace(language_model=0.0, encoder=0.0)

    def notify_kv_cache_ready(self):
        self.connector.on_kv_cache_ready()

    def get_kv_connector_handshake_metadata(self):
        metadata = self.connector.get_handshake_metadata()
        return None if metadata is None else {(self.pp_rank, self.tp_rank): metadata}

    def shutdown(self):
        if self.connector:
            self.connector.shutdown()

    # Each step.

    def fill(self, block_ids, word):
        if block_ids:
            for cache in self.caches:
                cache.fill(block_ids, word)

    def spoil_then_bind(self, metadata):
        """Reallocated blocks turn to junk as late as possible: after `handle_preemptions`, before any load."""
        self.fill(self.stale_blocks, JUNK)
        type(self.connector).bind_connector_metadata(self.connector, metadata)

    def execute_model(self, step, new_blocks):
        self.stale_blocks = set(new_blocks)
        with torch.inference_mode():
            return self.run_step(self, step)

    def prepare(self, step):
        self.update_requests(step)
        zeroed, copies = step.new_block_ids_to_zero or [], step.kv_cache_block_copies or []
        self.fill(zeroed, 0)
        for cache in self.caches if copies else ():
            cache.copy(copies)
        chunks = [
            Chunk(self.requests[request_id], count, len(step.scheduled_spec_decode_tokens.get(request_id, ())))
            for request_id, count in step.num_scheduled_tokens.items()
        ]
        self.batch = Batch(chunks, self.caches, self.config.num_speculative_tokens, self.is_last_stage)
        self.stale_blocks -= {*zeroed, *(target for _, target in copies), *self.batch.carry_over_states()}
        if not self.connector:
            self.fill(self.stale_blocks, JUNK)
        if self.rank == 0:
            for chunk in chunks:
                chunk.sequence.forward_passes.append(range(chunk.start, chunk.kept))
        return self.batch

    def update_requests(self, step):
        for request_id in step.finished_req_ids | (step.preempted_req_ids or set()):
            self.requests.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            num_outputs = len(new.prefill_token_ids) - new.prompt_len if new.prefill_token_ids else 0
            self.admit(new.req_id, new.block_ids, new.num_computed_tokens, num_outputs)
        known = step.scheduled_cached_reqs
        for request_id, block_ids, position, num_outputs in zip(
            known.req_ids, known.new_block_ids, known.num_computed_tokens, known.num_output_tokens, strict=True
        ):
            if request_id in versions.resumed_requests(known):
                self.admit(request_id, block_ids, position, num_outputs)
                continue
            request = self.requests[request_id]
            request.position = min(request.position, position)
            for table, more in zip(request.block_ids, block_ids or (), strict=False):
                table += more

    def admit(self, request_id, block_ids, position, num_outputs):
        sequence = self.sequences[request_id]
        num_known_tokens = sequence.num_prompt_tokens + num_outputs
        self.requests[request_id] = Progress(
            request_id, sequence, list(block_ids), position, num_known_tokens, position
        )

    def take_draft_token_ids(self):
        requests = [chunk.request for chunk in self.batch.chunks]
        return DraftTokenIds([request.request_id for request in requests], [request.drafts for request in requests])


class RigExecutor(Executor):
    supports_pp = True

    def __init__(self, config, options, sequences):
        self.workers = [Worker(config, options, rank, sequences) for rank in range(options.tp * options.pp)]
        self.output_rank = len(self.workers) - options.tp
        self.new_blocks = []  # allocated since the last step
        self.unanswered_jobs = Counter()  # by id, the ranks that have yet to report one of our loads or saves
        super().__init__(config)

    def _init_executor(self): ...

    def check_health(self): ...

    @classmethod
    def supports_async_scheduling(cls):
        return True

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        answers = [sent(getattr(worker, method)(*sent(args), **(kwargs or {}))) for worker in self.workers]
        for answer in answers:
            if isinstance(answer, WorkerMetadata):
                self.unanswered_jobs -= Counter(result.job_id for result in answer.results)
        return answers

    def execute_model(self, scheduler_output, non_block=True):
        outputs = self.collective_rpc("execute_model", args=(scheduler_output, self.new_blocks))
        self.new_blocks.clear()
        self.follow_jobs(scheduler_output, outputs)
        aggregator, rank = self.kv_output_aggregator, self.output_rank
        self.output = Future()
        self.output.set_result(aggregator.aggregate(outputs, rank) if aggregator else outputs[rank])
        return self.output

    def follow_jobs(self, step, outputs):
        metadata = step.kv_connector_metadata
        for each in getattr(metadata, "metadata", [metadata]):  # A MultiConnector has one for each child.
            if isinstance(each, ConnectorMetadata):
                self.unanswered_jobs.update({job.id: len(self.workers) for job in each.loads + each.saves})
        for output in outputs:
            metadata = output and output.kv_connector_output and output.kv_connector_output.kv_connector_worker_meta
            for each in getattr(metadata, "metadata", [metadata]):
                if isinstance(each, WorkerMetadata):
                    self.unanswered_jobs -= Counter(result.job_id for result in each.results)

    def sample_tokens(self, grammar_output, non_block=True):
        return self.output
