"""Today's engines beside what engines of version 0.1.0 stored and reported.

The checkpoint is stored too, since random weights differ between machines. In float32 with blocks of 32 tokens, vLLM
chooses the same attention kernel on every x86 processor, so the identity is the same on all of them.
"""

import mmap
import platform

import pytest

from tests import released
from tests.cli.program import Program
from tests.engine.answers import Answer
from tests.engine.counts import assert_served
from tests.engine.rig import free_port

pytestmark = pytest.mark.cpu_build  # An identity has vLLM's version in it.
on_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64" or mmap.PAGESIZE != 4096, reason="the sample is from x86, with pages of 4 KiB"
)


def identity_of_the_engine(pool_dir):
    (pool,) = Program("--directory", pool_dir).json("status")["pools"]
    (engine,) = pool["engines"]
    return engine["model_id"]


@on_x86
@pytest.mark.parametrize("by_module_path", [False, True])
def test_an_engine_hits_the_blocks_that_the_release_stored(start_engine, pool_dir, tmp_path, by_module_path):
    released.unpack("pool", pool_dir)
    settings = {"directory": str(pool_dir), "pool": released.POOL, "capacity": "1MiB"}
    transfer = {"kv_connector": "MooncakeShmConnector", "kv_role": "kv_both", "kv_connector_extra_config": settings}
    variables = {}
    if by_module_path:
        transfer["kv_connector_module_path"] = "mooncake_conn_plugins.vllm.connector"
        variables["VLLM_PLUGINS"] = ""
    engine = start_engine(released.text_model(tmp_path), kv_transfer_config=transfer, env=variables)
    assert engine.messages("WARNING") == []
    assert identity_of_the_engine(pool_dir) == released.recorded("identity")
    assert_served(engine, released.PROMPT, Answer(**released.recorded("answer")), released.STORED_TOKENS)
    assert engine.counts()["saved_blocks"] == 0


@on_x86
def test_a_multimodal_engine_has_the_identity_that_it_had_in_the_release(start_engine, pool_dir, tmp_path):
    start_engine(released.multimodal_model(tmp_path), {"directory": pool_dir, "capacity": "1MiB", "model_id": "v1"})
    assert identity_of_the_engine(pool_dir) == released.recorded("multimodal identity")


def test_metrics_keep_their_names_and_labels_and_reports_their_fields(start_engine, llama, pool_dir, tmp_path):
    for name, today in released.surface_of_engines(start_engine, llama, pool_dir, tmp_path, free_port()).items():
        # No job fails for the reason `unchecked`: weights that cannot be checked keep their engine out.
        assert {each for each in released.recorded(name) if not each.endswith(" unchecked")} <= set(today), name
