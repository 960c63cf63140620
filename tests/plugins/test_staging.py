"""The staged copies, with torch alone: on CPU tensors with a slow side stream, and on a GPU if there is one."""

import functools
import itertools
import os
import subprocess
import sys
import time
from concurrent.futures import Future

import pytest

from mooncake_conn.client import CacheClient, Priorities, Transfer
from mooncake_conn.settings import Settings
from tests.conftest import require_module

require_module("torch")

import torch  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from mooncake_conn_plugins.common import staging  # noqa: E402
from mooncake_conn_plugins.common.copier import DirectCopier  # noqa: E402
from mooncake_conn_plugins.common.jobs import Job  # noqa: E402
from mooncake_conn_plugins.common.layout import KVLayout, Layer, check_round_trip  # noqa: E402
from mooncake_conn_plugins.common.streams import CudaStream, ThreadEvent, ThreadStream  # noqa: E402
from tests.plugins.streams import Gate, GatedCopier  # noqa: E402

SIZES = {"L": 3, "B": 40, "H": 4, "N": 16, "C": 32}
HASHES = [os.urandom(32) for _ in range(20)]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


class Rank:
    """A KV cache in one of vLLM's layouts, with a storage for each layer, and its copier."""

    def __init__(self, client, device, layout="LBHNC", is_staged=True, blocks_per_buffer=3, **sizes):
        sizes = SIZES | sizes
        memory = torch.randn([sizes[axis] for axis in layout], device=device).to(torch.bfloat16)
        self.kv = memory.permute([layout.index(axis) for axis in "LBHNC"])
        self.layers = {
            str(i): Layer(torch.from_dlpack(each), sizes["H"], each[0].nbytes) for i, each in enumerate(self.kv)
        }
        self.layout = KVLayout.of(self.layers, tokens_first=layout.index("N") < layout.index("H"))
        self.gate = Gate()
        groups = {0: self.layout}
        if not is_staged:
            self.copier = DirectCopier(client, groups)
        elif device == "cpu":
            self.copier = GatedCopier(client, groups, gate=self.gate, blocks_per_buffer=blocks_per_buffer)
        else:
            size = (blocks_per_buffer * self.layout.block_bytes + self.layout.block_bytes // 2) // 8 * 8
            make_stream = functools.partial(CudaStream, memory.device)
            self.copier = staging.StagedCopier(client, groups, make_stream=make_stream, buffer_bytes=size)
        self._ids = itertools.count()

    def job(self, hashes, block_ids):
        transfer = Transfer(0, 1, hashes, list(block_ids), Priorities(1, list(range(len(hashes), 0, -1))))
        return Job(next(self._ids), "request", bytes(16), [transfer])

    def results(self, count=1):
        results, deadline = [], time.monotonic() + 60
        while len(results) < count and time.monotonic() < deadline:
            results += self.copier.take_results()
            time.sleep(0.001)
        return [(outcome.num_blocks, outcome.reason and outcome.reason.value) for _, outcome in results]


@pytest.fixture
def client(pool_name):
    client = CacheClient(Settings.parse({"pool": pool_name, "capacity": "64MiB"}))
    yield client
    client.close()


@on_each_device
@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
@pytest.mark.parametrize("content", [32, 3], ids=["words", "odd bytes"])
def test_blocks_arrive_whole_and_no_other_is_touched(client, device, layout, content):
    writer, reader = (Rank(client, device, layout, C=content) for _ in range(2))
    check_round_trip(writer.layout, writer.layers)
    sources, targets = torch.randperm(40)[:20].tolist(), torch.randperm(40)[:20].tolist()
    expected = reader.kv.clone()
    expected[:, targets] = writer.kv[:, sources]
    writer.copier.save([writer.job(HASHES[cut], sources[cut]) for cut in (slice(1), slice(1, 3), slice(3, 20))])
    assert writer.results(3) == [(1, None), (2, None), (17, None)]
    reader.copier.load(reader.job(HASHES, targets))
    assert reader.results() == [(20, None)]
    assert torch.equal(reader.kv, expected)


@on_each_device
@pytest.mark.parametrize("layout", ["LBHNC", "BLNHC"])
def test_staged_and_direct_copies_store_the_same_bytes(client, device, layout):
    writer, reader = Rank(client, device, layout), Rank(client, "cpu", layout, is_staged=False)
    writer.copier.save([writer.job(HASHES, range(20))])
    assert writer.results() == [(20, None)]
    reader.copier.load(reader.job(HASHES, range(20)))
    assert reader.results() == [(20, None)]
    assert torch.equal(reader.kv[:, :20], writer.kv[:, :20].cpu())


@on_each_device
def test_a_block_that_is_larger_than_the_devices_buffer_passes_in_pieces(client, device):
    rank = Rank(client, device, blocks_per_buffer=0)
    assert rank.copier.memory.device_bytes <= rank.layout.block_bytes
    rank.copier.save([rank.job(HASHES, range(20))])
    assert rank.results() == [(20, None)]
    rank.copier.load(rank.job(HASHES, range(20, 40)))
    assert rank.results() == [(20, None)]
    assert torch.equal(rank.kv[:, 20:], rank.kv[:, :20])


@on_each_device
def test_unlike_layers_in_allocations_of_their_own_arrive_whole(client, device):
    rank = Rank(client, device)
    tensors = [torch.randn(40, 1, 16, content, device=device) for content in (164, 33, 164, 33)]
    layout = KVLayout.of({str(i): Layer(each, 1, each[0].nbytes) for i, each in enumerate(tensors)})
    make_stream = ThreadStream if device == "cpu" else functools.partial(CudaStream, layout.device)
    rank.copier = staging.StagedCopier(client, {0: layout}, make_stream=make_stream, buffer_bytes=1 << 17)
    expected = [torch.cat([each[:20], each[:20]]) for each in tensors]
    rank.copier.save([rank.job(HASHES, range(20))])
    assert rank.results() == [(20, None)]
    rank.copier.load(rank.job(HASHES, range(20, 40)))
    assert rank.results() == [(20, None)]
    assert all(map(torch.equal, tensors, expected))


@pytest.mark.parametrize("block_id", [-1, 40])
def test_a_block_outside_the_cache_is_an_error_and_touches_nothing(client, block_id):
    rank = Rank(client, "cpu")
    original = rank.kv.clone()
    rank.copier.save([rank.job(HASHES[:1], [0])])
    assert rank.results() == [(1, None)]
    rank.copier.save([rank.job(HASHES[1:2], [block_id])])
    rank.copier.load(rank.job(HASHES[:1], [block_id]))
    assert rank.results(2) == [(0, "error")] * 2
    assert torch.equal(rank.kv, original)


@on_each_device
def test_a_load_stops_at_the_first_missing_block(client, device):
    rank = Rank(client, device)
    rank.copier.save([rank.job(HASHES[:7] + HASHES[8:], [*range(7), *range(8, 20)])])
    assert rank.results() == [(19, None)]
    expected = rank.kv.clone()
    expected[:, 20:27] = rank.kv[:, :7]
    rank.copier.load(rank.job(HASHES, range(20, 40)))
    assert rank.results() == [(7, "missing")]
    assert torch.equal(rank.kv, expected)


def test_a_stuck_device_holds_no_caller_and_loses_no_save(client):
    rank = Rank(client, "cpu")
    rank.copier.save([rank.job(HASHES[:2], range(2))])
    assert rank.results() == [(2, None)]
    rank.gate.clear()
    rank.copier.save([rank.job(HASHES[2:], range(2, 20))])
    rank.copier.load(rank.job(HASHES[:2], [30, 31]))
    rank.copier.drain(timeout=0.05)
    assert rank.copier.take_results() == []
    rank.gate.set()
    assert sorted(rank.results(2)) == [(2, None), (18, None)]


def test_a_cancelled_save_ends_at_once_and_publishes_nothing_of_its_blocks_next_owner(client):
    rank = Rank(client, "cpu")
    rank.gate.clear()
    cancelled, kept = rank.job(HASHES[:10], range(10)), rank.job(HASHES[10:], range(10, 20))
    rank.copier.save([cancelled, kept])
    rank.copier.drain(timeout=0.05)  # Its first blocks are now in flight.
    rank.copier.cancel([cancelled.id, 1000])
    assert rank.results() == [(0, "cancelled")]
    rank.kv[:, :10] = 0
    rank.copier.drain()
    assert rank.results() == [(10, None)]
    for block_hash in HASHES[:10]:
        rank.copier.load(rank.job([block_hash], [30]))
    assert rank.results(10) == [(0, "missing")] * 10


def test_a_cancelled_load_writes_nothing_after_its_result(client):
    rank = Rank(client, "cpu")
    rank.copier.save([rank.job(HASHES, range(20))])
    assert rank.results() == [(20, None)]
    expected = rank.kv.clone()
    rank.gate.clear()
    job = rank.job(HASHES, range(20, 40))
    rank.copier.load(job)
    rank.copier.cancel([job.id])
    rank.gate.set()
    ((count, reason),) = rank.results()
    assert count <= 6 and reason == "cancelled"
    expected[:, 20 : 20 + count] = expected[:, :count]
    rank.copier.close()
    assert torch.equal(rank.kv, expected)


def test_both_copies_come_after_the_compute_streams_earlier_work(client):
    step = Future()

    class BehindStream(ThreadStream):
        def mark(self):
            return ThreadEvent(step)

    rank = Rank(client, "cpu", is_staged=False)
    rank.copier.save([rank.job(HASHES[:1], [0])])
    rank.copier = staging.StagedCopier(client, {0: rank.layout}, make_stream=BehindStream, buffer_bytes=1 << 17)
    rank.copier.save([rank.job(HASHES[1:2], [1])])
    rank.copier.load(rank.job(HASHES[:1], [30]))
    rank.copier.drain(timeout=0.05)
    rank.kv[:, [1, 30]] = 7  # The step computes one block, and writes to the other for its last owner.
    step.set_result(None)
    assert rank.results(2) == [(1, None)] * 2
    rank.copier.load(rank.job(HASHES[1:2], [31]))
    assert rank.results() == [(1, None)]
    assert torch.equal(rank.kv[:, 30:32], rank.kv[:, :2])


class Launches(TorchDispatchMode):
    """Lists the calling thread's torch operations, less those that only make a view."""

    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view:
            self.names.append(operation.__name__.partition(".")[0])
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("num_layers", [1, 80])
def test_a_batch_takes_one_kernel_for_any_number_of_layers_and_none_on_the_models_thread(client, num_layers):
    on_streams, on_caller = [], []

    class CountingStream(ThreadStream):
        def run(self, after, work):
            def counted():
                with Launches(on_streams):
                    work()

            return super().run(after, counted)

    rank = Rank(client, "cpu", is_staged=False, L=num_layers, C=4)
    assert len(rank.layout.bundles) == num_layers
    rank.copier = staging.StagedCopier(client, {0: rank.layout}, make_stream=CountingStream, buffer_bytes=1 << 20)
    with Launches(on_caller):
        rank.copier.save([rank.job([block_hash], [index]) for index, block_hash in enumerate(HASHES)])
        assert rank.results(20) == [(1, None)] * 20
        rank.copier.load(rank.job(HASHES, range(20, 40)))
        assert rank.results() == [(20, None)]
    assert on_caller == []
    assert on_streams == ["copy_", "index_select", "copy_", "copy_", "copy_", "index_copy_"]


@pytest.mark.cuda
def test_neither_copy_waits_for_a_busy_compute_stream_and_a_load_comes_after_it(client):
    rank = Rank(client, "cuda")
    original = rank.kv[:, :3].clone()
    rank.copier.save([rank.job(HASHES[:3], range(3))])
    assert rank.results() == [(3, None)]
    rank.kv[:, 30:33].zero_()  # CUDA loads a kernel at its first use, which can wait for the device.
    rank.copier.load(rank.job(HASHES[:3], range(30, 33)))
    assert rank.results() == [(3, None)]
    torch.cuda._sleep(2 * 10**9)
    rank.kv[:, 30:33].zero_()  # Their last owner's kernel, which is still queued.
    rank.copier.save([rank.job(HASHES[3:], range(3, 20))])
    rank.copier.load(rank.job(HASHES[:3], range(30, 33)))
    assert not torch.cuda.current_stream().query()
    assert sorted(rank.results(2)) == [(3, None), (17, None)]
    assert torch.equal(rank.kv[:, 30:33], original)


@pytest.mark.parametrize(("block_kib", "pinned_mib"), [(256, 128), (2048, 128), (31 << 10, 128), (100 << 10, 512)])
def test_the_devices_memory_is_the_same_for_any_block_and_pinned_memory_is_bounded(client, block_kib, pinned_mib):
    tensor = torch.empty(3, 1, 16, block_kib * 64, dtype=torch.uint8)  # No page of these is ever touched.
    layout = KVLayout.of({"0": Layer(tensor, 1, block_kib << 10)})
    allocations = []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            if operation.__name__.startswith("empty"):
                allocations.append(result.nbytes)
            return result

    with Allocations():
        copier = staging.StagedCopier(client, {0: layout, 1: layout}, make_stream=ThreadStream)
    assert copier.memory == (64 << 20, pinned_mib << 20)
    assert sum(allocations) == sum(copier.memory)


def test_it_imports_without_vllm():
    code = "import sys; sys.modules['vllm'] = None; import mooncake_conn_plugins.common.staging"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
