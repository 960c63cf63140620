"""The reader's two guards, and the proof that these tests fail without them."""

import inspect
import textwrap

import pytest

from mooncake_conn.pool import lease, segment
from mooncake_conn.pool.buffers import Pieces
from mooncake_conn.pool.directory import File

from .support import chain, get, put, room_for

OLD, NEW = chain("old", 4), chain("new", 4)


def race_a_writer(open_pool, monkeypatch, kind, method, *, verify):
    """Read a block while a writer tries to recycle every slot, just before the reader's first call of a method."""
    reader, writer = open_pool(room_for(4), verify=verify), open_pool(None)
    put(writer, OLD)
    original, num_written = getattr(kind, method), []

    def after_the_writer(*args, **kwargs):
        monkeypatch.setattr(kind, method, original)
        num_written.append(put(writer, NEW))
        return original(*args, **kwargs)

    monkeypatch.setattr(kind, method, after_the_writer)
    return get(reader, OLD[:1]), *num_written


def test_a_block_is_not_recycled_between_its_check_and_its_copy(open_pool, monkeypatch):
    assert race_a_writer(open_pool, monkeypatch, Pieces, "fill_from", verify=True) == (1, 3)


def test_a_slot_recycled_between_opening_and_locking_is_a_quiet_miss(open_pool, monkeypatch, caplog):
    assert race_a_writer(open_pool, monkeypatch, File, "try_lock", verify=False) == (0, 4)
    assert not caplog.messages


def remove(monkeypatch, function, guard):
    """Replace a condition in a function's source with False."""
    source, scope = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(guard) == 1
    exec(source.replace(guard, "False"), function.__globals__, scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)


def test_without_the_readers_lock_a_test_fails(open_pool, monkeypatch):
    remove(monkeypatch, lease.hold, "not file.try_lock(exclusive=False)")
    with pytest.raises(AssertionError, match="wrong blocks were returned"):
        test_a_block_is_not_recycled_between_its_check_and_its_copy(open_pool, monkeypatch)


def test_without_the_key_check_a_test_fails(open_pool, monkeypatch, caplog):
    remove(monkeypatch, segment.payload_of, "data[: _KEY.size] != key")
    with pytest.raises(AssertionError, match="wrong blocks were returned"):
        test_a_slot_recycled_between_opening_and_locking_is_a_quiet_miss(open_pool, monkeypatch, caplog)
