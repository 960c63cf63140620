"""vLLM's engine core, with the calls that a test needs."""

import itertools
import logging
import os
import tempfile
import time
import weakref
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
from vllm import SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.platforms import current_platform
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.engine import core
from vllm.v1.request import Request

from mooncake_conn_plugins.vllm.media import HEADER as CONTENT_MEDIA_HEADER
from tests.plugins.rig import versions
from tests.plugins.rig.model import make_config, transfer_fields
from tests.plugins.rig.sequence import VOCABULARY_SIZE, Sequence, digest
from tests.plugins.rig.worker import RigExecutor, sent

STALL_SECONDS = 10
MAX_STEPS = 100_000
NUM_SPARE_TOKENS = 16  # async scheduling and drafts run past a request's last token


def prompt(length, seed=0):
    """Random tokens. With one seed, a shorter prompt is a prefix of a longer one."""
    return np.random.default_rng(seed).integers(VOCABULARY_SIZE, size=length).tolist()


def multi_connector(*children, **fields):
    """The `connector` option for a MultiConnector. Each child is a connector (name or class) and its settings."""
    connectors = [transfer_fields(connector, settings) for connector, settings in children]
    return transfer_fields("MultiConnector", {"connectors": connectors}) | fields


class Result:
    """A request's outcome so far. The counts come from the forward pass, whatever the connector claims."""

    def __init__(self, request, sequence):
        self.request = request  # None once it has finished
        self.id = request.request_id
        self.sequence = sequence
        self._num_preemptions = 0
        self.expected = sequence.tokens[sequence.num_prompt_tokens :][: request.max_tokens].tolist()
        self.tokens = []
        self.finish_reason = None  # then "length", "abort" or "error"
        self.kv_transfer_params = None  # of its reply

    @property
    def num_preemptions(self):
        return self.request.num_preemptions if self.request else self._num_preemptions

    def finish(self, reason):
        self.finish_reason = reason
        self._num_preemptions = self.num_preemptions
        self.request = None

    @property
    def reused(self):
        """The tokens that its first forward pass skipped."""
        return self.sequence.forward_passes[0].start

    @property
    def computed(self):
        """The prompt tokens that went through the forward pass; after a preemption, some of them twice."""
        length = self.sequence.num_prompt_tokens
        return sum(len(range(span.start, min(span.stop, length))) for span in self.sequence.forward_passes)


class LogRouter(logging.Handler):
    """Gives each record to the engine that ran last, also when a connector's thread logs between steps."""

    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        if record not in self.records[-1:]:  # At start-up it may listen on two loggers.
            self.records.append(record)


LOG_ROUTER = LogRouter()


def swap(mapping, values):
    """Sets the values, removing those that are None, and returns the former ones."""
    former = {name: mapping.pop(name, None) for name in values}
    mapping.update({name: value for name, value in values.items() if value is not None})
    return former


def swap_hash_globals(values):
    """Until an engine resolves its seed, NONE_HASH does not exist and the seed is None."""
    former = swap(vars(kv_cache_utils), values)
    vars(kv_cache_utils).setdefault("_NONE_HASH_SEED", None)
    return former


class Engine:
    def __init__(self, options):
        self.options = options
        self.logs = []  # the records of every logger under `vllm`
        self.connector_stats = []  # as each step sends them to the front end
        self.results = {}  # of unfinished requests
        self._sequences, self._adapters, self._ids = {}, {}, itertools.count()
        self._requests = weakref.WeakSet()
        self._environment = {"PYTHONHASHSEED": options.hash_seed}
        if options.hosts:
            self._environment["MOONCAKE_CONN_DIRECTORY"] = str(options.hosts[0])
        self._hash_globals = {"NONE_HASH": None, "_NONE_HASH_SEED": None}
        with ExitStack() as self._cleanup:
            self._start(Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mooncake-conn-rig-"))))
            self._cleanup = self._cleanup.pop_all()
        self.scheduler, self.workers = self.core.scheduler, self.core.model_executor.workers
        self.connector = self.scheduler.connector
        self._block_pool = self.scheduler.kv_cache_manager.block_pool
        self._block_pool.get_new_blocks = self._get_new_blocks
        # The model has no encoder, so vLLM gave it no room for images.
        self.scheduler.max_num_encoder_input_tokens = 1 << 20
        self.scheduler.encoder_cache_manager = EncoderCacheManager(1 << 20)

    def _start(self, folder):
        with (
            self.active(),
            versions.runner_choice(self.options.legacy_runner),
            # The CPU platform would turn off async scheduling, and the core's last steps change the whole process.
            mock.patch.object(type(current_platform), "check_and_update_config", side_effect=self.options.platform),
            mock.patch.multiple(core, freeze_gc_heap=mock.DEFAULT, enable_envs_cache=mock.DEFAULT),
        ):
            logging.getLogger("vllm.mooncake_conn").addHandler(LOG_ROUTER)
            self.config = make_config(folder, self.options, RigExecutor)
            logging.getLogger("vllm.mooncake_conn").removeHandler(LOG_ROUTER)
            logging.getLogger("vllm").addHandler(LOG_ROUTER)  # Making a config can reset the handlers.
            executor = RigExecutor(self.config, self.options, self._sequences)
            self._cleanup.callback(executor.shutdown)
            self.core = core.EngineCore(self.config, lambda _: executor, True)
            self._cleanup.callback(self.core.scheduler.shutdown)

    def _get_new_blocks(self, *args, **kwargs):
        blocks = type(self._block_pool).get_new_blocks(self._block_pool, *args, **kwargs)
        self.core.model_executor.new_blocks += [block.block_id for block in blocks]
        return blocks

    @contextmanager
    def active(self):
        """Gives the process this engine's hash seed. Needed only to call the connector or the core directly."""
        LOG_ROUTER.records = self.logs
        environment, hash_globals = swap(os.environ, self._environment), swap_hash_globals(self._hash_globals)
        try:
            yield
        finally:
            swap(os.environ, environment)
            self._hash_globals = swap_hash_globals(hash_globals)

    def messages(self, level=None, logger="mooncake"):
        """The text logged at exactly `level`, such as "WARNING", by loggers whose name contains `logger`."""
        return [r.getMessage() for r in self.logs if logger in r.name and level in (None, r.levelname)]

    def add(self, tokens, max_tokens=1, *, salt=None, lora=None, media=(), embeddings=None, hints=None, **sampling):
        """Queues a request. With `embeddings`, a tensor of one row per token, `tokens` is None."""
        seed = digest(self.options.weights, salt, lora and self._load_adapter(lora))
        sequence = Sequence(seed, tokens, max_tokens + NUM_SPARE_TOKENS, media, embeddings)
        features = [
            MultiModalFeatureSpec(None, "image", m.identifier or m.content, PlaceholderRange(m.offset, m.length))
            for m in media
        ]
        by_content = " ".join(str(index) for index, each in enumerate(media) if not each.identifier)
        with self.active():
            request = Request(
                request_id=f"r{next(self._ids)}",
                prompt_token_ids=tokens and list(tokens),
                sampling_params=SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, **sampling),
                pooling_params=None,
                prompt_embeds=embeddings,
                mm_features=features,
                lora_request=lora,
                cache_salt=salt,
                kv_hints=hints,
                trace_headers={CONTENT_MEDIA_HEADER: by_content},
                block_hasher=self.core.request_block_hasher,
            )
            assert request.num_tokens + max_tokens <= self.config.model_config.max_model_len, "Raise num_blocks."
            self._sequences[request.request_id] = sequence
            self.results[request.request_id] = Result(request, sequence)
            self._requests.add(request)
            self.core.add_request(request)
        return self.results[request.request_id]

    def _load_adapter(self, lora):
        """As in vLLM, an adapter keeps the weights it was loaded with, whatever becomes of its files."""
        if lora.load_inplace or lora.lora_int_id not in self._adapters:
            for worker in self.workers:
                worker.model_runner.lora_manager.add_adapter(lora)
            files = sorted(Path(lora.lora_path).glob("*"))
            self._adapters[lora.lora_int_id] = digest([file.read_bytes() for file in files] or lora.lora_path)
        return self._adapters[lora.lora_int_id]

    def abort(self, request_id):
        with self.active():
            self.core.abort_requests([request_id])
        if request_id in self.results:
            self._finish(request_id, "abort")

    def _finish(self, request_id, reason):
        self.results.pop(request_id).finish(reason)
        del self._sequences[request_id]

    @property
    def has_work(self):
        return bool(self.scheduler.has_requests() or self.core.batch_queue)

    def step(self):
        """One turn of the core's loop. Returns whether it ran the model."""
        with self.active():
            outputs, ran_model = self.core.step_fn()
            self.core.post_step(ran_model)
        for batch in (outputs or {}).values():
            if batch.scheduler_stats and batch.scheduler_stats.kv_connector_stats:
                self.connector_stats.append(sent(batch.scheduler_stats.kv_connector_stats))
            for output in batch.outputs:
                result = self.results[output.request_id]
                result.tokens += output.new_token_ids
                assert result.tokens == result.expected[: len(result.tokens)], f"{result.id} got a wrong token."
                if output.finished:
                    result.kv_transfer_params = output.kv_transfer_params
                    self._finish(result.id, str(output.finish_reason))
        return ran_model

    def run(self):
        """Steps until the real core would go to sleep."""
        last_progress = time.monotonic()
        for _ in range(MAX_STEPS):
            if not self.has_work:
                return
            if self.step():
                last_progress = time.monotonic()
            elif self.has_work:
                assert time.monotonic() - last_progress < STALL_SECONDS, f"Stalled: {self._statuses()}"
                time.sleep(0.0002)  # for a connector's threads
        raise AssertionError(f"Never finished: {self._statuses()}")

    def generate(self, tokens, max_tokens=1, **options):
        result = self.add(tokens, max_tokens, **options)
        self.run()
        return result

    def reset_prefix_cache(self, **options):
        with self.active():
            assert self.core.reset_prefix_cache(**options)

    def _statuses(self):
        return {request_id: request.status.name for request_id, request in self.scheduler.requests.items()}

    def num_kept_requests(self):
        """The requests that anything in the process still refers to."""
        return len(self._requests)

    def assert_idle(self):
        assert not (self.has_work or self.results or self.scheduler.requests), f"Left over: {self._statuses()}"
        num_held = self._block_pool.num_gpu_blocks - 1 - self._block_pool.get_num_free_blocks()  # less the null block
        assert num_held == 0, f"{num_held} blocks are still held."

    def close(self):
        with self.active():
            self._cleanup.close()
