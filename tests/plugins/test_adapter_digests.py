"""An adapter's files are read once, and the scheduler goes on meanwhile."""

import threading
from types import SimpleNamespace

import pytest
from vllm.lora.request import LoRARequest

from mooncake_conn_plugins.common.weights import files
from mooncake_conn_plugins.vllm.scheduler import admission
from tests.plugins.rig import prompt
from tests.plugins.support import assert_nothing_left, faults, hit, only_warning, segments


@pytest.fixture
def lora(tmp_path):
    (tmp_path / "adapter_model.safetensors").write_text("old")
    return LoRARequest("a", 1, str(tmp_path))


@pytest.fixture
def slow_disk(monkeypatch):
    """Counts the schedulers' digests, and holds each back until its gate is set."""
    disk = SimpleNamespace(gate=threading.Event(), num_digests=0)
    digest_files = files.digest_files

    def digest(paths):
        disk.num_digests += 1
        assert disk.gate.wait(60)
        return digest_files(paths)

    monkeypatch.setattr(files, "digest_files", digest)
    monkeypatch.setattr(admission, "MAX_DIGEST_SECONDS", 60)
    yield disk
    disk.gate.set()


def test_a_fresh_adapter_is_read_once_while_other_requests_run(make_engine, lora, slow_disk):
    engine = make_engine(lora=True, max_seqs=16)
    waiting = [engine.add(prompt(40, seed), lora=lora) for seed in range(12)]
    plain = engine.add(prompt(40), 3)
    for _ in range(20):
        engine.step()
    assert plain.tokens == plain.expected and not any(each.tokens for each in waiting)
    engine.abort(waiting.pop().id)
    slow_disk.gate.set()
    engine.run()
    assert all(each.tokens == each.expected for each in waiting)
    assert hit(engine, prompt(40, 5), lora=lora) == 32
    assert slow_disk.num_digests == 1 and not faults(engine)
    assert_nothing_left(engine)


def test_a_request_stops_waiting_for_files_that_hang(make_engine, lora, slow_disk, pool_name, monkeypatch):
    engine = make_engine(lora=True)
    with monkeypatch.context() as patch:
        patch.setattr(admission, "MAX_DIGEST_SECONDS", 0.01)
        assert hit(engine, prompt(40), lora=lora) == 0
    assert faults(engine) == {"unshared_requests adapter": 1} and "to read" in only_warning(engine)
    assert segments(pool_name) == []
    slow_disk.gate.set()
    assert [hit(engine, prompt(40), lora=lora) for _ in range(2)] == [0, 32]


def test_files_that_change_while_they_are_read_name_no_block(make_engine, lora, slow_disk, pool_name, tmp_path):
    engine = make_engine(lora=True)
    result = engine.add(prompt(40), lora=lora)
    engine.step()
    (tmp_path / "adapter_model.safetensors").write_text("newer")
    slow_disk.gate.set()
    engine.run()
    assert result.tokens == result.expected and segments(pool_name) == []
    assert "changed while it was being read" in only_warning(engine)
