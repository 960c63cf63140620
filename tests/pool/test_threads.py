"""Copies take no more cores than a container pays for."""

import os

import pytest

from mooncake_conn.pool.segments import threads


@pytest.mark.parametrize(
    ("text", "num_cores"),
    [("50000 100000\n", 1), ("250000 100000\n", 3), ("max 100000\n", 64), (None, 64)],
)
def test_the_quota_bounds_the_free_cores(tmp_path, monkeypatch, text, num_cores):
    if text:
        (tmp_path / "cpu.max").write_text(text)
    monkeypatch.setattr(threads, "CPU_MAX", tmp_path / "cpu.max")
    monkeypatch.setattr(threads, "quota_cores", threads.quota_cores.__wrapped__)
    monkeypatch.setattr(os, "cpu_count", lambda: 1000)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert threads.free_cores() == num_cores
