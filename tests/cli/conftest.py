import contextlib
import time

import pytest

from mooncake_conn import Pool
from mooncake_conn.identity import ALGORITHM_FACT, SEED_FACT, namespace_digest
from mooncake_conn.pool.admin.records import Record
from mooncake_conn.pool.store import Store
from mooncake_conn.settings import Settings
from tests.cli.program import Program

FACTS = {"weights": "abc", ALGORITHM_FACT: "sha256", SEED_FACT: "default", "dtype": "bfloat16"}


@pytest.fixture(autouse=True)
def default_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


@pytest.fixture
def pool(pool_dir):
    """This user's default pool, in a folder of its own."""
    with Pool(capacity="8MiB", directory=pool_dir) as pool:
        yield pool


@pytest.fixture
def cli(pool_dir):
    return Program("--directory", pool_dir)


@pytest.fixture
def join(pool, pool_dir):
    """Holds a live record as an engine does, and returns its store. tests/engine has the real thing."""
    with contextlib.ExitStack() as stores:

        def join(facts=None, pool=pool.name, **engine):
            facts = FACTS | (facts or {})
            usual = {"model": "llama", "pid": 7, "host": "box", "started": time.time(), "role": "kv_both", "tp": 1}
            usual["fixes"] = {
                ALGORITHM_FACT: "use the same --prefix-caching-hash-algo",
                "dtype": "use the same --dtype",
            }
            store = stores.enter_context(contextlib.closing(Store(Settings(pool, 8 << 20, str(pool_dir)))))
            store.join(Record(namespace_digest(facts), facts, usual | {"reproducible": True} | engine))
            return store

        yield join
