"""`mooncake-conn selftest`, with torch alone. It must pass on sound copies, and notice each kind of broken one."""

import json
import subprocess
import sys
from unittest import mock

import pytest

from mooncake_conn.cli.main import main
from mooncake_conn.client import CacheClient, Outcome
from mooncake_conn.errors import MissReason, SettingError
from mooncake_conn.settings import Settings
from tests.cli.program import Program
from tests.conftest import require_module

require_module("torch")

import torch  # noqa: E402

from mooncake_conn_plugins.common import selftest  # noqa: E402
from mooncake_conn_plugins.common.chunks import ChunkTable  # noqa: E402


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_command_passes_and_leaves_no_pool(pool_dir, device):
    report = Program().json("selftest", "--device", device, "--directory", pool_dir)
    assert (report["ok"], report["lost_saves"], report["device"].partition(":")[0]) == (True, 0, device)
    assert report["load_ratio"] > 0 and report["save_ratio"] > 0
    assert 0 < report["device_bytes"] <= 96 << 20
    assert [shape["block_bytes"] for shape in report["shapes"]] == [2 << 20, 256 << 10]
    assert ("proves nothing of a GPU" in report.get("note", "")) == (device == "cpu")
    assert list(pool_dir.iterdir()) == []


@pytest.fixture
def run_small(pool_dir, monkeypatch, capsys):
    """Runs the command in this process, on a short prompt. Returns its exit status and its output."""
    monkeypatch.setitem(selftest.SCALES, "cpu", selftest.Scale(16 << 20, 2, 64, torch.float32))
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    monkeypatch.setattr("logging.basicConfig", lambda **options: None)

    def run(*arguments):
        status = main(["selftest", "--device", "cpu", "--directory", str(pool_dir), *arguments])
        assert list(pool_dir.iterdir()) == []
        return status, capsys.readouterr().out

    return run


def test_the_report_for_people_says_what_a_cpu_proves(run_small):
    status, text = run_small()
    assert status == 0
    assert all(words in text for words in ("TP=8", "64 MiB on the device", "Passed", "proves nothing of a GPU"))


def test_one_wrong_bit_fails_it(run_small, monkeypatch):
    scatter = ChunkTable.scatter

    def flip_then_scatter(table, rows, source):
        source[-1] ^= 1
        scatter(table, rows, source)

    monkeypatch.setattr(ChunkTable, "scatter", flip_then_scatter)
    status, text = run_small()
    assert status == 1 and "wrong bytes" in text


def test_lost_saves_fail_it(run_small, monkeypatch):
    monkeypatch.setattr(CacheClient, "write", lambda *arguments: Outcome(reason=MissReason.FULL))
    status, text = run_small("--json")
    report = json.loads(text)
    assert (status, report["ok"], report["lost_saves"], report["wrong_blocks"]) == (1, False, 2 * (8 + 64), 0)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (RuntimeError("The driver is too old.\nCompile with DSA."), "on cpu: The driver is too old. Check the driver"),
        (torch.OutOfMemoryError(), "free on cpu. Stop an engine"),
    ],
    ids=["driver", "memory"],
)
def test_a_device_that_cannot_be_used_gets_a_clear_error(pool_name, monkeypatch, error, words):
    monkeypatch.setattr(torch, "set_num_threads", mock.Mock(side_effect=error))
    with pytest.raises(SettingError, match=words):
        selftest.run(torch.device("cpu"), Settings(pool_name))


def test_without_torch_it_says_so():
    code = "import sys; sys.modules['torch'] = None; from mooncake_conn.cli.main import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", code, "selftest"], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("mooncake-conn: selftest needs torch")


@pytest.mark.parametrize(
    ("name", "num_gpus", "words"),
    [("tpu", 2, "Use cuda, cuda:N or cpu"), ("cuda:2", 2, "last that torch finds is cuda:1"), ("cuda", 0, "no GPU")],
)
def test_a_wrong_device_is_refused_with_its_fix(monkeypatch, name, num_gpus, words):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: num_gpus)
    with pytest.raises(SettingError, match=words):
        selftest.find_device(name)


def test_a_device_is_read_as_people_type_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    names = ["CPU", "cuda", "gpu", "1", " CUDA:1", "cuda1"]
    assert [str(selftest.find_device(name)) for name in names] == ["cpu", *["cuda:0"] * 2, *["cuda:1"] * 3]
