"""The staged copies, with torch alone: on CPU tensors with a slow side stream, and on a GPU if there is one."""

import itertools
import os
import subprocess
import sys
import threading
import time

import pytest

from mooncake_conn.client import CacheClient, Priorities, Transfer
from mooncake_conn.settings import Settings
from tests.conftest import require_module

require_module("torch")

import torch  # noqa: E402

from mooncake_conn_plugins.common import staging  # noqa: E402
from mooncake_conn_plugins.common.copier import DirectCopier  # noqa: E402
from mooncake_conn_plugins.common.jobs import Job  # noqa: E402
from mooncake_conn_plugins.common.layout import KVLayout, Layer, check_round_trip  # noqa: E402
from tests.plugins.streams import SlowStream  # noqa: E402

SIZES = {"L": 3, "B": 40, "H": 4, "N": 16, "C": 32}
HASHES = [os.urandom(32) for _ in range(20)]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


class Rank:
    """A KV cache in one of vLLM's layouts, and its copier."""

    def __init__(self, client, device, layout="LBHNC", is_staged=True, num_buffers=16, **sizes):
        sizes = SIZES | sizes
        memory = torch.randn([sizes[axis] for axis in layout], device=device).to(torch.bfloat16)
        self.kv = memory.permute([layout.index(axis) for axis in "LBHNC"])
        self.layers = {str(i): Layer(each, sizes["H"], each[0].nbytes) for i, each in enumerate(self.kv)}
        self.layout = KVLayout.of(self.layers, tokens_first=layout.index("N") < layout.index("H"))
        self.gate = threading.Event()
        self.gate.set()
        make_stream = (
            (lambda: SlowStream(self.gate)) if device == "cpu" else (lambda: staging.CudaStream(memory.device))
        )
        size = 3 * self.layout.block_bytes
        room = torch.empty(size * (num_buffers + 2), dtype=torch.uint8, device=device)
        options = {"make_stream": make_stream, "buffer_bytes": size, "memory": room}
        groups = {0: self.layout}
        self.copier = staging.StagedCopier(client, groups, **options) if is_staged else DirectCopier(client, groups)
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
    assert len(reader.layout.bundles) == 1  # One kernel moves all layers.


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
def test_blocks_may_be_reused_as_soon_as_a_save_has_been_asked_for(client, device):
    rank = Rank(client, device)
    original = rank.kv[:, :20].clone()
    rank.gate.clear()
    rank.copier.save([rank.job(HASHES, range(20))])
    rank.kv.zero_()
    rank.gate.set()
    assert rank.results() == [(20, None)]
    rank.copier.load(rank.job(HASHES, range(20)))
    assert rank.results() == [(20, None)]
    assert torch.equal(rank.kv[:, :20], original)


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


def test_a_stuck_device_holds_no_caller_and_staging_stays_bounded(client):
    rank = Rank(client, "cpu", num_buffers=2)
    rank.copier.save([rank.job(HASHES[:2], range(2))])
    assert rank.results() == [(2, None)]
    rank.gate.clear()
    rank.copier.save([rank.job(HASHES[2:], range(2, 20))])
    rank.copier.load(rank.job(HASHES[:2], [30, 31]))
    time.sleep(0.05)
    assert rank.copier.take_results() == []
    rank.gate.set()
    assert sorted(rank.results(2), key=str) == [(2, None), (6, "staging")]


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


@pytest.mark.parametrize(
    ("block_mib", "step_mib", "free_mib", "expected_mib"),
    [
        (2, 256, 8000, 352),
        (20, 400, 8000, 736),
        (2, 4096, 8000, 1024),
        (2, 4096, 1024, 256),
        (2, 256, 100, 96),
        (100, 100, 100, 300),
    ],
)
def test_staging_holds_a_step_within_its_bounds(monkeypatch, block_mib, step_mib, free_mib, expected_mib):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_mib << 20, 0))
    monkeypatch.setattr(torch, "empty", lambda count, **options: count)
    assert staging.reserve(torch.device("cuda", 1), [(block_mib << 20, step_mib // block_mib)]) == expected_mib << 20


def test_it_imports_without_vllm():
    code = "import sys; sys.modules['vllm'] = None; import mooncake_conn_plugins.common.staging"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
