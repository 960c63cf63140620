"""One rank's side: describes its KV to the scheduler, and runs the scheduler's jobs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from vllm.distributed import parallel_state

from mooncake_conn.pool.store import Store
from mooncake_conn.settings import Settings

from . import compat, fingerprint, patches, staging, verdict
from .adapters import LoadedAdapters
from .copier import Copier
from .jobs import Job, Result, UnsupportedError
from .log import explain
from .messages import Hello, Report, Step
from .pages import Layer, Pages, check_round_trip
from .watch import OUT_OF_MEMORY, WeightsWatch


class EndedLoads(NamedTuple):
    requests: set[str]
    failed_requests: set[str]
    bad_blocks: set[int]  # Of requests that keep the blocks before them.


class WorkerSide:
    def __init__(self, config: Any, cache_config: Any, settings: Settings) -> None:
        self._config, self._cache_config, self._settings = config, cache_config, settings
        self._store = Store(settings)
        self._store.faults.mute("capacity", "filesystem", "wipe")  # The scheduler says these, once for all ranks.
        stage, rank = parallel_state.get_pp_group().rank_in_group, parallel_state.get_tp_group().rank_in_group
        self._hello = Hello(stage, rank)
        self._layers: dict[int, dict[str, Layer]] = {}
        self._copier: Copier | None = None
        self._model: torch.nn.Module | None = None
        self._watch: WeightsWatch | None = None
        self._are_weights_checked = True
        self._adapters = LoadedAdapters()
        self._step_blocks: dict[int, tuple[int, int]] = {}
        self._staging: torch.Tensor | None = None
        self._loads: dict[int, Job] = {}
        self._report = Report()

    def register(self, tensors: Mapping[str, torch.Tensor]) -> None:
        try:
            self._describe(tensors)
        except Exception as error:
            self._stop(error)

    def hello(self) -> Hello:
        """Finish starting. This comes after vLLM's warm-up, which leaves the GPU's memory as it will stay."""
        if not (self._copier or self._hello.problem):
            try:
                self._start()
            except Exception as error:
                self._stop(error)
        return self._hello

    def begin_step(self, step: Step) -> None:
        """Before the forward pass."""
        if step.wants_hello:
            self._report.hellos.append(self.hello())
        if self._watch:
            if step.suspects_weights:
                self._watch.suspect()
            if step.follows_idle:
                self._watch.sample_soon()
            if (step.loads or step.saves) and not self._hello.problem:
                self._check_weights(self._watch)

    def _check_weights(self, watch: WeightsWatch) -> None:
        try:
            change = watch.change()
        except OUT_OF_MEMORY:
            self._are_weights_checked = False
            return
        self._are_weights_checked = True
        if change:
            self._stop(UnsupportedError(f"its weights have changed: {change}. Restart it on the new weights' files"))

    def load(self, step: Step) -> None:
        for job in step.loads:
            self._loads[job.id] = job
            if self._admit(job, is_adapter_right=self._adapters.may_load(job)) and self._copier:
                try:
                    self._copier.load(job)
                except Exception as error:
                    self._stop(error)
                    self._report.results.append(Result(job.id, fault="error"))

    def save(self, step: Step) -> None:
        self._adapters.note_forward_pass(step.number, step.adapters)
        jobs = [job for job in step.saves if self._admit(job, is_adapter_right=self._adapters.may_save(job))]
        if jobs and self._copier:
            try:
                self._copier.save(jobs)
            except Exception as error:
                self._stop(error)
                self._report.results += [Result(job.id, fault="error") for job in jobs]

    def take_ended_loads(self) -> EndedLoads:
        if self._copier:
            self._report.results += self._copier.take_results()
        ended = EndedLoads(set(), set(), set())
        for result in self._report.results:
            if job := self._loads.pop(result.job_id, None):
                ended.requests.add(job.request_id)
                if result.fault and result.num_blocks and job.may_keep_head:
                    ended.bad_blocks.update(
                        [id_ for each in job.transfers for id_ in each.block_ids][result.num_blocks :]
                    )
                elif result.fault:
                    ended.failed_requests.add(job.request_id)
        return ended

    def take_report(self) -> Report | None:
        report, self._report = self._report, Report()
        return report if report.results or report.hellos or report.problem else None

    def close(self) -> None:
        if self._copier:
            self._copier.close()
        self._store.close()

    def _admit(self, job: Job, *, is_adapter_right: bool) -> bool:
        fault = None
        if not self._copier or self._hello.problem:
            fault = "off"
        elif not self._are_weights_checked:
            fault = "unchecked"
        elif not is_adapter_right:
            fault = "adapter"
        elif not job.transfers:
            fault = "unplanned"
        if fault:
            self._report.results.append(Result(job.id, fault=fault))
        return fault is None

    def _stop(self, error: Exception) -> None:
        if not self._hello.problem:
            self._hello.problem = self._report.problem = explain(error)

    def _describe(self, tensors: Mapping[str, torch.Tensor]) -> None:
        config, hello = self._config, self._hello
        verdict.check_config(config)
        groups = compat.cache_groups(self._cache_config)
        specs = {name: spec for group in groups for name, spec in group.specs.items()}
        modules = config.compilation_config.static_forward_context
        verdict.check_layers(specs.values(), [modules[name] for name in specs])
        if not hello.place:  # vLLM registers again when it has moved its tensors.
            worker = patches.WORKER.require()
            self._model = worker.get_model()
            hello.place = fingerprint.place(self._settings)
            self._watch = WeightsWatch(worker, config)
            if config.lora_config:
                self._adapters.watch(worker.model_runner)
            if (hello.stage, hello.rank) == (0, 0):
                hello.facts = fingerprint.model_facts(config, self._settings, self._model)
        for index, group in enumerate(groups):
            if group.specs:
                layers = {name: _layer(tensors[name], spec) for name, spec in group.specs.items()}
                block_bytes = Pages.of(layers).block_bytes  # This refuses an unknown layout.
                self._layers[index] = layers
                hello.splits[index] = fingerprint.split_of(group, config, self._model)._replace(block_bytes=block_bytes)
                for name, facts in fingerprint.layer_facts(group, tensors, hello.splits[index].shards, config).items():
                    hello.facts.setdefault(name, {})[f"stage {hello.stage} group {index}"] = facts
                num_blocks = -(-config.scheduler_config.max_num_batched_tokens // group.block_size)
                self._step_blocks[index] = block_bytes, num_blocks
        hello.device = fingerprint.device_fact([tensors[name] for name in specs])
        if compat.sizes_cache_after_warm_up(config):
            self._reserve_staging()  # Now, since vLLM will give all that is free then to its KV cache.
        if self._copier:
            self._copier.close()
            self._report.results += self._copier.take_results()
            self._start()

    def _start(self) -> None:
        if not self._layers:
            raise UnsupportedError("vLLM has given no KV tensors to the connector")
        order = self._config.cache_config.get_resolved_kv_cache_layout().name
        groups = {}
        for index, layers in self._layers.items():
            groups[index] = pages = Pages.of(
                layers,
                tokens_first=order.index("N") < order.index("H"),
                rank=self._hello.rank,
                ranks=self._config.parallel_config.tensor_parallel_size,
                shards=self._hello.splits[index].shards,
            )
            if pages.device.type not in ("cpu", "cuda"):
                raise UnsupportedError(f"its KV is on a device of type {pages.device.type}, and not a CPU or CUDA")
            check_round_trip(pages, layers)
        if self._watch:
            self._watch.start()
        self._reserve_staging()
        self._copier = staging.make_copier(self._store, groups, self._hello.stage, self._staging)

    def _reserve_staging(self) -> None:
        if self._staging is None:
            device = next(layer.tensor.device for layers in self._layers.values() for layer in layers.values())
            self._staging = staging.reserve(device, list(self._step_blocks.values()))


def _layer(tensor: torch.Tensor, spec: Any) -> Layer:
    return Layer(tensor, spec.num_heads, spec.num_heads * spec.num_states * spec.state_content_size_bytes)
