"""The rig as fixtures, available to every test."""

import functools

import pytest

from tests.engine.models import make_lora, make_model
from tests.engine.process import CPU_BUILD, NEWEST
from tests.engine.rig import Engine, Server


def pytest_itemcollected(item):
    if {"start_engine", "start_server", "tiny_model"} & set(getattr(item, "fixturenames", ())):
        item.add_marker("engine")


@pytest.fixture
def release(request):
    return CPU_BUILD if request.node.get_closest_marker("cpu_build") else NEWEST


def _starter(kind, release):
    started = []

    def start(*args, **kwargs):
        started.append(kind(*args, **{"release": release, **kwargs}))
        return started[-1]

    yield start
    for process in started:
        process.close()
        print(f"--- log of {kind.__name__} {process.pid} ---\n{process.log}")  # Shown if the test failed.


@pytest.fixture
def start_engine(pool_name, pool_dir, release):
    """`Engine`, closed after the test. It depends on the pool's fixtures so that they are cleaned up after it."""
    yield from _starter(Engine, release)


@pytest.fixture
def start_server(pool_name, pool_dir, release):
    """`Server`, closed after the test."""
    yield from _starter(Server, release)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("llama", seed=1)`, made once for all tests. To change the files, use `make_model` on a tmp_path."""

    @functools.cache
    def make(architecture, seed=0, **config):
        return make_model(tmp_path_factory.mktemp(architecture), architecture, seed, **config)

    return make


@pytest.fixture(scope="session")
def llama(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="session")
def reference(llama):
    """One engine for all tests that computes every answer of `llama` in full. Tests must not change it."""
    with Engine(llama, enable_prefix_caching=False) as engine:
        yield engine


@pytest.fixture(scope="session")
def gemma(tiny_model):
    return tiny_model("gemma2")


@pytest.fixture(scope="session")
def qwen_next(tiny_model):
    return tiny_model("qwen3_next")


@pytest.fixture(scope="session")
def mamba(tiny_model):
    return tiny_model("mamba2")


@pytest.fixture(scope="session")
def lora(tmp_path_factory):
    return make_lora(tmp_path_factory.mktemp("lora"))
