"""Runs the staged copier as an engine would, beside a compute loop, and checks every byte. It needs no engine."""

import contextlib
import os
import random
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch.utils.dlpack import from_dlpack

from mooncake_conn.client import CacheClient, EngineInfo, Group, GroupLayout, Outcome, Prefix
from mooncake_conn.errors import SettingError, printable
from mooncake_conn.settings import Settings, format_size

from .errors import UnsupportedError
from .jobs import Job
from .layout import KVLayout, Layer, check_round_trip
from .staging import StagedCopier
from .streams import CopyStream, CudaStream, ThreadStream

# Llama-3-8B in bfloat16, with blocks of 16 tokens.
NUM_LAYERS = 32
BLOCK_TOKENS = 16
WORDS_PER_HEAD = 64  # A token's K and V, as 64-bit words.
HEADS_BY_SHAPE = {"Llama-3-8B": 8, "Llama-3-8B at TP=8": 1}

NUM_JOBS = 8  # A prompt is saved and loaded in so many parts, and each part's blocks are reused as its save ends.
NUM_IDLE_STEPS = 10
MAX_DEVICE_BYTES = 96 << 20
JUNK = 0x5A5A5A5A5A5A5A5A


class Scale(NamedTuple):
    prompt_bytes: int
    num_rounds: int  # The first warms up and fills the pool. It is checked, but not timed.
    matrix_size: int
    matrix_dtype: torch.dtype


SCALES = {"cuda": Scale(512 << 20, 21, 4096, torch.float16), "cpu": Scale(96 << 20, 4, 256, torch.float32)}


@dataclass
class Samples:
    """One figure for each round."""

    load_seconds: list[float] = field(default_factory=list)
    save_seconds: list[float] = field(default_factory=list)
    up_seconds: list[float] = field(default_factory=list)
    down_seconds: list[float] = field(default_factory=list)
    load_slowdowns: list[float] = field(default_factory=list)
    save_slowdowns: list[float] = field(default_factory=list)


def find_device(name: str) -> torch.device:
    """Return the device that a user has named, such as `cuda:1` or just `1`."""
    match = re.fullmatch(r"(cpu)|(?:cuda|gpu)|(?:(?:cuda|gpu):?)?(\d{1,4})", name.strip().lower())
    if not match:
        raise SettingError(f"--device {printable(name)} is not a device that can be tested. Use cuda, cuda:N or cpu.")
    if match[1]:
        return torch.device("cpu")
    index = int(match[2] or 0)
    count = torch.cuda.device_count()
    if not count:
        raise SettingError(
            f"torch {torch.__version__} finds no GPU. Check the driver, CUDA_VISIBLE_DEVICES and that this is a CUDA "
            "build of torch. `--device cpu` runs the same code without one."
        )
    if index >= count:
        raise SettingError(f"There is no device cuda:{index}. The last that torch finds is cuda:{count - 1}.")
    return torch.device("cuda", index)


def pool_bytes(device: torch.device) -> int:
    """The pool holds little more than one prompt, so that later rounds recycle its slots, as a full pool does."""
    return SCALES[device.type].prompt_bytes * 5 // 4


def run(device: torch.device, settings: Settings) -> dict[str, Any]:
    """Return the report. The caller removes the pool that the settings name."""
    try:
        return _run(device, settings)
    except torch.OutOfMemoryError:
        needed = format_size(5 * SCALES[device.type].prompt_bytes)
        raise SettingError(f"The test needs {needed} free on {device}. Stop an engine there.") from None
    except (RuntimeError, UnsupportedError) as error:  # torch counts GPUs that it cannot use, as under an old driver.
        cause = printable(str(error).partition("\n")[0], limit=500).rstrip(".")
        raise SettingError(
            f"The test could not run on {device}: {cause}. Check the driver, and that the device is free. If other "
            "programs work there, do not use the cache, and report this."
        ) from None


@torch.inference_mode()
def _run(device: torch.device, settings: Settings) -> dict[str, Any]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(1)  # Or the compute loop would leave no core for the copies.
    shapes = []
    with contextlib.closing(CacheClient(replace(settings, capacity=pool_bytes(device)))) as client:
        for name, num_heads in HEADS_BY_SHAPE.items():
            shapes.append({"name": name} | Trial(client, device, num_heads).run())
    report: dict[str, Any] = {"device": str(device), "torch": torch.__version__}
    report["device_name"] = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    for name in ("load_ratio", "save_ratio"):
        report[name] = min(shape[name] for shape in shapes)
    for name in ("slowdown", "device_bytes", "pinned_bytes"):
        report[name] = max(shape[name] for shape in shapes)
    for name in ("lost_saves", "failed_loads", "wrong_blocks"):
        report[name] = sum(shape[name] for shape in shapes)
    has_faults = report["lost_saves"] or report["failed_loads"] or report["wrong_blocks"]
    return {"ok": not has_faults and report["device_bytes"] <= MAX_DEVICE_BYTES, **report, "shapes": shapes}


class Trial:
    """One shape of KV. Each round computes a prompt in half of the blocks, saves it, and loads it into the others."""

    def __init__(self, client: CacheClient, device: torch.device, num_heads: int) -> None:
        self._device = device
        self._scale = SCALES[device.type]
        page = (num_heads, BLOCK_TOKENS, WORDS_PER_HEAD)
        page_bytes = num_heads * BLOCK_TOKENS * WORDS_PER_HEAD * 8
        self._num_blocks = self._scale.prompt_bytes // (NUM_LAYERS * page_bytes)
        self._kv = torch.full((NUM_LAYERS, 2 * self._num_blocks, *page), JUNK, dtype=torch.int64, device=device)
        self._prompt = torch.empty((NUM_LAYERS, self._num_blocks, *page), dtype=torch.int64, device=device)
        self._matrices = torch.randn(3, *[self._scale.matrix_size] * 2, dtype=self._scale.matrix_dtype, device=device)
        self._pinned = self._make_stream().pinned(self._prompt.nbytes)

        # Each layer gets a storage of its own, as in vLLM's extensible KV cache.
        layers = {str(i): Layer(from_dlpack(each), num_heads, page_bytes) for i, each in enumerate(self._kv)}
        self._layout = KVLayout.of(layers)
        self._copier = StagedCopier(client, {0: self._layout}, make_stream=self._make_stream)
        group = GroupLayout(0, Group(), {0: self._layout.block_bytes})
        name = f"selftest with {num_heads} heads"
        self._cache = client.register({"weights": name}, [group], EngineInfo(name, "kv_both", 1, "random"))

        self._samples = Samples()
        self._reasons: Counter[str] = Counter()
        self._faults = {"lost_saves": 0, "failed_loads": 0, "wrong_blocks": 0}
        try:
            check_round_trip(self._layout, layers, as_on_a_gpu=True)
        except UnsupportedError:
            self._faults["wrong_blocks"] += 1
        self._transient_bytes = 0  # What torch allocates on the device while copies run.
        self._idle_step_seconds = 0.0

    def run(self) -> dict[str, Any]:
        with contextlib.closing(self._copier):
            for _ in range(self._scale.num_rounds):
                self._run_round()
        samples = {name: values[1:] for name, values in vars(self._samples).items()}
        median = {name: statistics.median(values) for name, values in samples.items()}
        return {
            "block_bytes": self._layout.block_bytes,
            "load_bytes_per_second": round(self._prompt.nbytes / median["load_seconds"]),
            "save_bytes_per_second": round(self._prompt.nbytes / median["save_seconds"]),
            "load_ratio": _median_ratio(samples["up_seconds"], samples["load_seconds"]),
            "save_ratio": _median_ratio(samples["down_seconds"], samples["save_seconds"]),
            "slowdown": round(max(median["load_slowdowns"], median["save_slowdowns"]), 4),
            "device_bytes": self._copier.memory.device_bytes + self._transient_bytes,
            "pinned_bytes": self._copier.memory.pinned_bytes,
            **self._faults,
            "reasons": dict(self._reasons),
        }

    def _run_round(self) -> None:
        block_ids = random.sample(range(2 * self._num_blocks), 2 * self._num_blocks)
        sources = block_ids[: self._num_blocks]
        targets = block_ids[self._num_blocks :]
        prefix = self._cache.new_prefix()
        prefix.extend([os.urandom(32) for _ in sources])
        self._prompt.random_(-(1 << 63), None)
        self._time_pinned_copies()
        self._idle_step_seconds = statistics.median(self._timed(self._compute) for _ in range(NUM_IDLE_STEPS))
        self._save(prefix, sources)
        is_loaded = self._load(prefix, targets)
        # A load fills its own blocks, and touches no other.
        is_wrong = self._differs(targets, self._prompt) & is_loaded
        self._faults["wrong_blocks"] += int(is_wrong.sum()) + int(self._differs(sources, JUNK).sum())

    def _save(self, prefix: Prefix, block_ids: list[int]) -> None:
        plans = {}
        for job_id, span in enumerate(self._spans()):
            blocks = {0: {index: block_ids[index] for index in span}}
            plans[job_id] = self._cache.plan_save(prefix, blocks, span.start, span.stop, len(prefix))
        jobs = [Job(job_id, "", prefix.namespace, plan.transfers if plan else []) for job_id, plan in plans.items()]
        on_device = self._to_device(block_ids)

        def start() -> None:
            self._kv.index_copy_(1, on_device, self._prompt)  # On a GPU this is still queued when the saves start.
            self._copier.save(jobs)

        def reuse(span: range) -> None:
            self._kv.index_fill_(1, on_device[span.start : span.stop], JUNK)

        outcomes = self._run_jobs(start, reuse, self._samples.save_seconds, self._samples.save_slowdowns)
        for job_id, outcome in outcomes.items():
            if plan := plans[job_id]:
                self._cache.end_save(plan, has_stored=outcome.num_blocks > 0)
        self._faults["lost_saves"] += self._num_blocks - sum(outcome.num_blocks for outcome in outcomes.values())

    def _load(self, prefix: Prefix, block_ids: list[int]) -> torch.Tensor:
        """Return which blocks the copier says it has filled."""
        jobs = []
        for job_id, span in enumerate(self._spans()):
            transfers = self._cache.plan_load(prefix, {0: {index: block_ids[index] for index in span}})
            jobs.append(Job(job_id, "", prefix.namespace, transfers))
        on_device = self._to_device(block_ids)

        def start() -> None:
            self._kv.index_fill_(1, on_device, JUNK)  # The blocks' last owner, which the loads must come after.
            for job in jobs:
                self._copier.load(job)

        outcomes = self._run_jobs(start, lambda span: None, self._samples.load_seconds, self._samples.load_slowdowns)
        is_loaded = torch.zeros(self._num_blocks, dtype=torch.bool)
        for job_id, span in enumerate(self._spans()):
            is_loaded[span.start : span.start + outcomes[job_id].num_blocks] = True
        self._faults["failed_loads"] += self._num_blocks - int(is_loaded.sum())
        return is_loaded

    def _run_jobs(
        self, start: Callable[[], None], on_end: Callable[[range], None], seconds: list[float], slowdowns: list[float]
    ) -> dict[int, Outcome]:
        """Take steps until every job has its result. Add to the samples how long that took, and how slow steps were."""
        outcomes: dict[int, Outcome] = {}
        step_seconds = []
        with self._watching_memory():
            started = time.perf_counter()
            self._compute()  # The step that the jobs come with.
            start()
            while len(outcomes) < NUM_JOBS:
                step_seconds.append(self._timed(self._compute))
                for job_id, outcome in self._copier.take_results():
                    outcomes[job_id] = outcome
                    on_end(self._spans()[job_id])
            seconds.append(time.perf_counter() - started)
        slowdowns.append(statistics.mean(step_seconds) / self._idle_step_seconds - 1)
        self._reasons.update(outcome.reason.value for outcome in outcomes.values() if outcome.reason)
        return outcomes

    def _time_pinned_copies(self) -> None:
        on_device = self._prompt.view(-1).view(torch.uint8)
        self._samples.down_seconds.append(self._timed(lambda: self._pinned.copy_(on_device, non_blocking=True)))
        self._samples.up_seconds.append(self._timed(lambda: on_device.copy_(self._pinned, non_blocking=True)))

    def _compute(self) -> None:
        left, right, product = self._matrices
        torch.mm(left, right, out=product)

    def _differs(self, block_ids: list[int], expected: torch.Tensor | int) -> torch.Tensor:
        found = self._kv.index_select(1, self._to_device(block_ids))
        return (found != expected).flatten(2).any(dim=2).any(dim=0).cpu()

    def _spans(self) -> list[range]:
        size = self._num_blocks // NUM_JOBS
        return [range(start, start + size) for start in range(0, self._num_blocks, size)]

    def _to_device(self, block_ids: list[int]) -> torch.Tensor:
        return torch.tensor(block_ids, device=self._device)

    # What differs between a GPU and a CPU.

    def _make_stream(self) -> CopyStream:
        return CudaStream(self._device) if self._device.type == "cuda" else ThreadStream()

    def _timed(self, work: Callable[[], object]) -> float:
        """Time some work on the compute stream. The side streams are not waited for."""
        self._wait_for_compute()
        started = time.perf_counter()
        work()
        self._wait_for_compute()
        return time.perf_counter() - started

    def _wait_for_compute(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    @contextlib.contextmanager
    def _watching_memory(self) -> Iterator[None]:
        if self._device.type != "cuda":
            yield
            return
        torch.cuda.reset_peak_memory_stats(self._device)
        before = torch.cuda.memory_allocated(self._device)
        yield
        self._transient_bytes = max(self._transient_bytes, torch.cuda.max_memory_allocated(self._device) - before)


def _median_ratio(numerators: list[float], denominators: list[float]) -> float:
    return round(statistics.median(a / b for a, b in zip(numerators, denominators, strict=True)), 3)
