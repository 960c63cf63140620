"""Fixtures for tests of the plugin on vLLM's own scheduler and tensors."""

import functools
import importlib.util
from contextlib import ExitStack, closing

import pytest

from mooncake_conn.errors import logger

if importlib.util.find_spec("vllm"):
    from tests.plugins import rig  # Chooses vLLM's platform, so it must come before any test module.


@pytest.fixture
def make_engine(pool_name, monkeypatch):
    """Builds engines from the options of `rig.Options`. They share one new pool, and are closed afterwards."""
    # The connector sends our log to vLLM's, where other tests would not find it.
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    with ExitStack() as engines:
        engines.callback(logger.setLevel, logger.level)

        def make(settings=None, **options):
            options = rig.Options(settings={"pool": pool_name, **(settings or {})}, **options)
            return engines.enter_context(closing(rig.Engine(options)))

        yield make


@pytest.fixture
def use_staging(make_engine, monkeypatch):
    """After a call, new engines copy as on a GPU. It returns the gate that holds their side streams while clear."""
    from mooncake_conn_plugins.common import staging
    from tests.plugins.streams import Gate, GatedCopier

    gate = Gate()

    def use(**options):
        monkeypatch.setattr(staging, "make_copier", functools.partial(GatedCopier, gate=gate, **options))
        return gate

    yield use
    gate.set()


@pytest.fixture(params=["direct", "staged"])
def either_copier(request, use_staging):
    if request.param == "staged":
        use_staging()
