import time
from types import SimpleNamespace

import pytest

from mooncake_conn import Pool, errors
from mooncake_conn.pool import store
from mooncake_conn.pool.segments import file, kernel, mapping
from mooncake_conn.pool.slots import growth
from tests.conftest import require


@pytest.fixture(autouse=True, params=["native", "twin"])
def either_kernel(request, monkeypatch):
    """Every test of the pool runs on the native kernel, and again on its Python twin."""
    require(request.param == "twin" or kernel.native, "the native kernel is missing or stale: `make test` builds it")
    mapping.drop_kept_mappings()
    monkeypatch.setattr(kernel, "is_native", request.param == "native")
    yield request.param
    mapping.drop_kept_mappings()


@pytest.fixture
def open_pool(pool_dir):
    """Opens the test's pool. Each call is another attachment, with locks and a victim queue of its own."""
    opened = []

    def open_one(capacity="1MiB", **settings):
        opened.append(Pool("p", capacity, **{"directory": pool_dir, **settings}))
        return opened[-1]

    yield open_one
    for pool in opened:
        pool.close()


@pytest.fixture
def pool(open_pool):
    return open_pool()


@pytest.fixture
def clock(monkeypatch):
    """The pool's time stands still but for its sleeps, so that a wait is counted instead of timed."""
    clock = SimpleNamespace(now=time.monotonic())

    def sleep(seconds):
        clock.now += seconds

    for module in (file, growth, store, errors):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    return clock
