"""One rank's half of the connector. It describes its KV to the scheduler, and runs the scheduler's jobs."""

import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from vllm.distributed import parallel_state

from mooncake_conn.client import CacheClient, Outcome
from mooncake_conn.errors import MissReason
from mooncake_conn.settings import Settings

from ...common import staging
from ...common.copier import Copier
from ...common.errors import UnsupportedError
from ...common.jobs import Job, JobResult
from ...common.layout import KVLayout, Layer, check_round_trip
from .. import compat, patches, support_checks
from ..launch import GIVEN_SETTINGS
from ..log import explain
from ..metadata import (
    ConnectorMetadata,
    HostFailure,
    WeightsReport,
    WorkerHandshake,
    WorkerMetadata,
    drain_call,
    report_call,
)
from . import checkpoints, fingerprint
from .follower import Follower
from .live_weights import LiveWeights, can_change_without_a_call
from .lora import LoadedAdapters

DRAIN_SECONDS = 1.0  # How long a reset waits for saves before it cancels them.


class EndedLoads(NamedTuple):
    request_ids: set[str]
    failed_request_ids: set[str]
    bad_block_ids: set[int]  # Of requests that keep the blocks before them.


class ConnectorWorker:
    def __init__(self, config: Any, cache_config: Any, settings: Settings) -> None:
        self._config = config
        self._cache_config = cache_config
        self._client = CacheClient(settings, is_leader=False)
        stage = parallel_state.get_pp_group().rank_in_group
        rank = parallel_state.get_tp_group().rank_in_group
        self._handshake = WorkerHandshake(stage, rank)
        self._global_rank = stage * config.parallel_config.tensor_parallel_size + rank
        self._follower = Follower(self._client, self._global_rank)
        self._saved_groups: list[int] | None = None  # The scheduler chooses them if there are several hosts.
        self._layers: dict[int, dict[str, Layer]] = {}  # By cache group.
        self._copier: Copier | None = None
        self._model: torch.nn.Module | None = None
        self._weights: LiveWeights
        self._adapters = LoadedAdapters()
        self._loads: dict[int, Job] = {}
        self._saves: set[int] = set()
        self._first_wanted_job = 0  # A reset has ended the jobs before this one.
        self._drained_requests: set[str] = set()  # It has ended their loads, and vLLM is yet to hear of that.
        self._output = WorkerMetadata()

    # Starting and stopping.

    def register(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Take the KV tensors. vLLM calls this again when it has moved them."""
        try:
            self._register(tensors)
        except Exception as error:
            self._stop(error)

    def handshake(self) -> WorkerHandshake:
        """Finish starting. This comes after vLLM's warm-up, and after it has sized its KV cache."""
        if not self._copier and not self._handshake.problem:
            try:
                self._start_copier()
                if self._global_rank == 0:
                    self._handshake.facts |= fingerprint.context_parallel_facts(self._config)
                self._handshake.live_digest = self._weights.start()
            except Exception as error:
                self._stop(error)
        return self._handshake

    def leave_pool(self) -> None:
        self._client.close()

    def close(self) -> None:
        """vLLM's worker outlives a shutdown and refers to us, so let go of all that takes the device's memory."""
        if self._copier:
            self._copier.close()
        self._copier = None
        self._layers.clear()
        self._model = None
        self._client.close()

    def drain_jobs(self, next_job_id: int) -> WorkerMetadata:
        """End all jobs, between two steps. Afterwards none of their blocks is written, or read to be published."""
        self._first_wanted_job = next_job_id  # A step in flight may still bring some.
        if self._copier:
            self._copier.cancel(self._loads)
            self._copier.drain(DRAIN_SECONDS)
            self._copier.cancel(self._saves)
            self._copier.drain()
            self._output.results += self._copier.take_results()
        for job_id, outcome in self._output.results:
            self._saves.discard(job_id)
            if job_id in self._loads:  # Its blocks are taken away, also if it has filled them.
                self._drained_requests.add(self._loads.pop(job_id).request_id)
                outcome.num_blocks = 0
                outcome.reason = MissReason.CANCELLED
        return self.take_output() or WorkerMetadata()

    def report_weights(self) -> WeightsReport:
        self._adapters.check()
        return self._weights.report()

    # Each step.

    def begin_step(self, metadata: ConnectorMetadata) -> None:
        """This comes before the forward pass."""
        if metadata.wants_handshake:
            self._output.handshakes.append(self.handshake())
        if metadata.cancelled and self._copier:
            self._copier.cancel(metadata.cancelled)
        if metadata.placement and self._copier:
            self._saved_groups = [group_id for group_id, _, _ in metadata.placement.parts[self._global_rank]]
            self._copier.io.save_only(self._saved_groups)
        try:
            self._output.answers += self._follower.follow(metadata)
        except Exception as error:
            self._stop(error)

    def start_loads(self, metadata: ConnectorMetadata) -> None:
        for job in metadata.loads:
            self._loads[job.id] = job
            if self._admit(job, is_adapter_right=self._adapters.may_load(job)) and self._copier:
                try:
                    self._copier.load(job)
                except Exception as error:
                    self._stop(error)
                    self._fail(job, MissReason.ERROR)

    def start_saves(self, metadata: ConnectorMetadata) -> None:
        """This comes after the forward pass."""
        self._adapters.note_forward_pass(metadata.step, metadata.adapters)
        jobs = [job for job in metadata.saves if self._admit(job, is_adapter_right=self._adapters.may_save(job))]
        if jobs and self._copier:
            try:
                self._copier.save(jobs)
                self._saves.update(job.id for job in jobs)
            except Exception as error:
                self._stop(error)
                for job in jobs:
                    self._fail(job, MissReason.ERROR)

    def take_ended_loads(self) -> EndedLoads:
        if self._copier:
            self._output.results += self._copier.take_results()
        ended = EndedLoads(set(self._drained_requests), set(self._drained_requests), set())
        self._drained_requests.clear()
        for job_id, outcome in self._output.results:
            self._saves.discard(job_id)
            job = self._loads.pop(job_id, None)
            if job is None:
                continue
            ended.request_ids.add(job.request_id)
            if outcome.reason and outcome.num_blocks and job.may_keep_head:
                block_ids = [block_id for transfer in job.transfers for block_id in transfer.block_ids]
                ended.bad_block_ids.update(block_ids[outcome.num_blocks :])
            elif outcome.reason:
                ended.failed_request_ids.add(job.request_id)
        return ended

    def take_output(self) -> WorkerMetadata | None:
        output = self._output
        self._output = WorkerMetadata()
        host = self._follower.host
        if host is not None:
            output.failures = [
                HostFailure(job_id, host, outcome.reason) for job_id, outcome in output.results if outcome.reason
            ]
        return output if output.results or output.handshakes or output.problem or output.answers else None

    def _admit(self, job: Job, *, is_adapter_right: bool) -> bool:
        """Return whether a job may run. One that may not has failed."""
        if not self._copier or self._handshake.problem:
            self._fail(job, MissReason.OFF)
        elif job.id < self._first_wanted_job:
            self._fail(job, MissReason.CANCELLED)
        elif not is_adapter_right:
            self._fail(job, MissReason.ADAPTER)
        elif not job.transfers:
            self._fail(job, MissReason.UNPLANNED)
        else:
            return True
        return False

    def _fail(self, job: Job, reason: MissReason) -> None:
        self._output.results.append(JobResult(job.id, Outcome(reason=reason)))

    def _stop(self, error: Exception) -> None:
        if not self._handshake.problem:
            self._handshake.problem = explain(error)
            self._output.problem = self._handshake.problem

    def _register(self, tensors: Mapping[str, torch.Tensor]) -> None:
        support_checks.check_config(self._config)
        groups = compat.cache_groups(self._config, self._cache_config)
        specs = {name: spec for group in groups.values() for name, spec in group.specs.items()}
        modules = self._config.compilation_config.static_forward_context
        support_checks.check_layers(specs.values(), [modules[name] for name in specs])
        if self._model is None:
            self._meet_model()
        for group_id, group in groups.items():
            if group.specs:
                self._describe_group(group_id, group, tensors)
        self._weights.leave_out(tensors[name] for name in specs)
        # Recurrent states come as plain bytes, whatever their type.
        attention = [name for group in groups.values() if group.kind != compat.RECURRENT for name in group.specs]
        is_quantized = any(tensors[name].element_size() == 1 for name in attention)
        self._handshake.device = fingerprint.device_fact([tensors[name] for name in specs], is_quantized=is_quantized)
        if self._copier:
            self._copier.close()
            self._output.results += self._copier.take_results()
            self._copier = None  # Its memory is free before the next one takes as much.
            self._start_copier()

    def _meet_model(self) -> None:
        worker = patches.WORKER.require()
        given = self._config.kv_transfer_config.kv_connector_extra_config
        if hasattr(worker, drain_call(given)):
            raise UnsupportedError("it has two connectors for one pool. Remove one")
        setattr(worker, drain_call(given), self.drain_jobs)
        setattr(worker, report_call(given), self.report_weights)
        self._model = worker.get_model()
        self._weights = LiveWeights(worker, self._config)
        self._handshake.shm_id = self._client.shm_id()
        self._handshake.host_name = socket.gethostname()
        self._handshake.runs_user_code = can_change_without_a_call(self._config)
        if self._config.lora_config:
            self._adapters.watch(worker.model_runner, takes_digests=self._handshake.runs_user_code)
        # Data parallel ranks shift the local rank, and not every executor tells the number of hosts.
        is_first_on_host = self._global_rank % self._config.parallel_config.local_world_size == 0
        if is_first_on_host or getattr(worker, "local_rank", None) == 0:
            self._read_model()

    def _read_model(self) -> None:
        handshake = self._handshake
        settings = self._client.settings
        handshake.code_digest = checkpoints.companions_digest(self._config.model_config, self._config.load_config)
        facts = fingerprint.model_facts(self._config, settings, self._model)
        try:
            facts["weights"] = fingerprint.starting_weights(self._config, settings, self._model)
        except UnsupportedError as error:
            handshake.weights_problem = explain(error)
        given = getattr(self._config.model_config, GIVEN_SETTINGS)
        handshake.host_facts = facts | given | fingerprint.context_parallel_facts(self._config)
        handshake.host_facts["model's code"] = handshake.code_digest
        if self._global_rank == 0:
            handshake.facts = facts

    def _describe_group(self, group_id: int, group: compat.CacheGroup, tensors: Mapping[str, torch.Tensor]) -> None:
        handshake = self._handshake
        layers = {name: describe_layer(tensors[name], spec) for name, spec in group.specs.items()}
        block_bytes = KVLayout.of(layers).block_bytes  # This refuses an unknown layout.
        self._layers[group_id] = layers
        sharding = fingerprint.sharding(group, self._config, self._model)
        handshake.shardings[group_id] = sharding._replace(block_bytes=block_bytes)
        num_head_shards = sharding.num_shards // sharding.token_shards
        for name, facts in fingerprint.layer_facts(group, tensors, num_head_shards, self._config).items():
            handshake.facts.setdefault(name, {})[f"stage {handshake.stage} group {group_id}"] = facts

    def _start_copier(self) -> None:
        if not self._layers:
            raise UnsupportedError("vLLM has given no KV tensors to the connector")
        axes = self._config.cache_config.get_resolved_kv_cache_layout().name
        layouts = {}
        for group_id, layers in self._layers.items():
            layout = KVLayout.of(
                layers,
                tokens_first=axes.index("N") < axes.index("H"),
                rank=self._handshake.rank,
                num_ranks=self._config.parallel_config.tensor_parallel_size,
                num_shards=self._handshake.shardings[group_id].num_shards,
                token_shards=self._handshake.shardings[group_id].token_shards,
            )
            if layout.device.type not in ("cpu", "cuda"):
                raise UnsupportedError(f"its KV is on a device of type {layout.device.type}, and not a CPU or CUDA")
            check_round_trip(layout, layers)
            layouts[group_id] = layout
        # On a CPU with AMX, vLLM's attention uses it without asking Linux if the first step has one token, as after
        # a whole hit. That kills the process.
        torch.cpu._init_amx()
        self._copier = staging.make_copier(self._client, layouts, self._handshake.stage)
        self._handshake.memory = self._copier.memory
        if self._saved_groups is not None:
            self._copier.io.save_only(self._saved_groups)


def describe_layer(tensor: torch.Tensor, spec: Any) -> Layer:
    return Layer(tensor, spec.num_heads, spec.num_heads * spec.num_states * spec.state_content_size_bytes)
