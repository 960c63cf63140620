"""The connector as vLLM sees it: a facade over the scheduler's half and a worker's half."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from mooncake_conn.errors import logger
from mooncake_conn.settings import Settings

from . import TESTED_RELEASES, USE_A_TESTED_RELEASE

try:
    from vllm.distributed.kv_transfer.kv_connector.v1 import base

    from . import compat, launch, patches
    from .log import explain, forward_to_engine
    from .metadata import ConnectorMetadata, WorkerHandshake, WorkerMetadata
    from .metrics import ConnectorStats, PromMetrics
    from .scheduler.scheduler import ConnectorScheduler
    from .worker.worker import ConnectorWorker

    _HOST_MEMORY = base.CacheHitSource.HOST
    _TransferResults = base.KVConnectorTransferResults
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"mooncake-conn does not work with this release of vLLM ({error}). {USE_A_TESTED_RELEASE}, upgrade "
        "mooncake-conn, or start without --kv-transfer-config."
    ) from error

launch.catch_up()


class MooncakeShmConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Shares KV blocks with the other engines on this host. Its methods are vLLM's, and for vLLM alone to call."""

    _cache_hit_source = _HOST_MEMORY

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        forward_to_engine()
        settings = Settings.parse(vllm_config.kv_transfer_config.kv_connector_extra_config)
        self._outer = patches.outer_connector()
        self._bad_blocks: set[int] = set()
        if role == base.KVConnectorRole.SCHEDULER:
            self._scheduler = ConnectorScheduler(vllm_config, kv_cache_config, settings)
            if self._outer:
                self._scheduler.make_room_for_other_connectors()
            self._recompute_failed_loads()
            if compat.RELEASE not in TESTED_RELEASES:
                logger.warning(
                    "vLLM %s is untested (tested: %s). The cache is used if a round trip on its KV tensors succeeds.",
                    compat.VERSION,
                    ", ".join(TESTED_RELEASES),
                )
        else:
            self._worker = ConnectorWorker(vllm_config, kv_cache_config, settings)

    def _recompute_failed_loads(self) -> None:
        """Another process may evict a block between our lookup and our load, and that must not fail a request."""
        transfer = (self._outer or self)._kv_transfer_config
        if transfer.kv_load_failure_policy != "recompute" and self._kv_transfer_config.is_kv_consumer:
            transfer.kv_load_failure_policy = "recompute"
            if self._outer:
                logger.warning(
                    "kv_load_failure_policy is now 'recompute' for all connectors under %s, so that an evicted block "
                    "cannot fail a request. Set it so yourself to silence this.",
                    type(self._outer).__name__,
                )
            else:
                self._scheduler.handshake.remark = (
                    "A failed load recomputes: kv_load_failure_policy is now 'recompute'."
                )

    def shutdown(self) -> None:
        (self._scheduler if self.role == base.KVConnectorRole.SCHEDULER else self._worker).close()

    def checkpoint_prepare(self) -> None:
        """The image of a process may be restored on any host, so it must hold no file, lock or child of ours."""
        (self._scheduler if self.role == base.KVConnectorRole.SCHEDULER else self._worker).leave_pool()

    def checkpoint_restore(self) -> None:
        if self.role == base.KVConnectorRole.SCHEDULER:  # A worker attaches again with its next job.
            with self._guard() as scheduler:
                scheduler.handshake.rejoin()

    # What vLLM asks before it builds a connector.

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @property
    def has_unordered_loads(self) -> bool:
        """A load waits for all that the compute stream has been given, so a step's output need not wait too."""
        return False

    @classmethod
    def supports_checkpoint(cls, vllm_config: Any) -> bool:
        return True

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> ConnectorStats:
        return ConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(cls, vllm_config: Any, *arguments: Any) -> PromMetrics:
        return PromMetrics(vllm_config, *arguments)

    # The scheduler.

    @contextlib.contextmanager
    def _guard(self) -> Iterator[ConnectorScheduler]:
        """An error of ours turns the cache off, and the engine goes on."""
        try:
            yield self._scheduler
        except Exception as error:
            with contextlib.suppress(Exception):
                self._scheduler.stop(explain(error))

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        with self._guard() as scheduler:
            scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[tuple[int, int], Any]) -> None:
        workers = [each for each in metadata.values() if isinstance(each, WorkerHandshake)]
        if workers:
            with self._guard() as scheduler:
                scheduler.on_handshake(workers)

    def may_load_async(self, request: Any) -> bool:
        return bool(self._kv_transfer_config.is_kv_consumer)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        if self._scheduler.is_sleeping(request):
            return None, False
        # Always asynchronous: a synchronous load enters vLLM's prefix cache before it is known to have succeeded.
        with self._guard() as scheduler:
            num_tokens = scheduler.look_up(request, num_computed_tokens)
            return num_tokens, bool(num_tokens)
        return 0, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        with self._guard() as scheduler:
            scheduler.on_allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> ConnectorMetadata:
        with self._guard() as scheduler:
            scheduler.plan_step(scheduler_output)
        return self._scheduler.take_metadata()

    def update_connector_output(self, connector_output: Any) -> None:
        if connector_output.invalid_block_ids:
            self._scheduler.on_bad_blocks()
        output = connector_output.kv_connector_worker_meta
        with self._guard() as scheduler:
            scheduler.on_step_ended()
            if isinstance(output, WorkerMetadata):
                scheduler.on_worker_output(output)

    def request_finished(self, request: Any, block_ids: object) -> tuple[bool, dict[str, Any] | None]:
        with self._guard() as scheduler:
            return False, scheduler.on_finished(request)
        return False, None

    request_finished_all_groups = request_finished

    def reset_cache(self) -> None:
        """Leave the pool alone: other engines use it, and vLLM calls this for every sleep and pause."""
        self._scheduler.explain_reset()

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.will_free_blocks()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_work()

    def take_events(self) -> list[Any]:
        return self._scheduler.take_events()

    def get_kv_connector_stats(self) -> ConnectorStats | None:
        if self.role == base.KVConnectorRole.SCHEDULER:
            with self._guard() as scheduler:
                data = scheduler.take_stats()
                return ConnectorStats(data) if data else None
        return None

    # A worker. The hooks for each layer stay empty, which keeps full CUDA graphs.

    def register_kv_caches(self, kv_caches: Mapping[str, Any]) -> None:
        self._worker.register(kv_caches)

    def get_handshake_metadata(self) -> WorkerHandshake | None:
        # A MultiConnector may hand one child's handshake to all the others. There ours goes with the first step.
        handshake = self._worker.handshake()
        return None if self._outer else handshake

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        if isinstance(connector_metadata, ConnectorMetadata):
            self._worker.begin_step(connector_metadata)
            self._worker.start_loads(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """The loads have started. vLLM calls this after the forward pass, and on a GPU they would queue behind it."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        if isinstance(self._connector_metadata, ConnectorMetadata):
            self._worker.start_saves(self._connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended = self._worker.take_ended_loads()
        self._bad_blocks |= ended.bad_block_ids
        return _TransferResults(finished_recving=ended.request_ids, failed_recving=ended.failed_request_ids)

    def get_block_ids_with_load_errors(self) -> set[int]:
        bad_blocks = self._bad_blocks
        self._bad_blocks = set()
        return bad_blocks

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        return self._worker.take_output()
