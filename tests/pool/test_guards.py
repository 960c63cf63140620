"""The reader's two guards. Without its lock, or without its check of the key, a reader here gets a wrong block."""

import pytest

from mooncake_conn.pool.segments.buffers import Pieces
from mooncake_conn.pool.segments.file import File

from .support import chain, get, put, room_for

OLD = chain("old", 4)
NEW = chain("new", 4)

# Python cannot stop the kernel within a block. test_kernel.py races it instead.
pytestmark = pytest.mark.parametrize("either_kernel", ["twin"], indirect=True)


def race_a_writer(open_pool, monkeypatch, kind, method, *, verify):
    """Read a block while a writer tries to recycle every slot, just before the reader's first call of a method."""
    reader = open_pool(room_for(4), verify=verify)
    writer = open_pool(None)
    put(writer, OLD)
    original = getattr(kind, method)
    num_written = []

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
