"""The connectors that `peers` compares: what each needs running, its engine options, and its proof of a hit."""

import json
import os
import secrets
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.figures import scratch_pool
from tests.engine.answers import assert_same_answer
from tests.engine.counts import assert_served
from tests.engine.process import ROOT
from tests.tiers.servers import MooncakeStore, Program

LMCACHE_FOLDER = ROOT / ".deps/lmcache"
CACHE_BYTES = 1 << 29
ANSWER_TOKENS = 4
VARIABLES = {"PYTHONPATH": str(LMCACHE_FOLDER), "LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}


def _transfer_config(connector, settings):
    config = {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": settings}
    # A failed load then ends the request, so the tokens that vLLM counts as cached were really loaded.
    return {"kv_transfer_config": {**config, "kv_load_failure_policy": "fail"}}


def _start(cleanup, program):
    cleanup.callback(program.kill)
    program.start()


class Connector:
    """The constructor takes an ExitStack and the network namespace, starts the servers and sets `options`."""

    needs_namespace = False
    survives_a_fork = True
    writer_holds_the_blocks = False

    @staticmethod
    def why_missing():
        return None

    def ask(self, reader, prompt, cold, stored_tokens):
        """The reader's answer from this connector alone. It may compute the last stored block again."""
        reader.reset_prefix_cache()
        answer = reader.generate(prompt, max_tokens=ANSWER_TOKENS)
        assert_same_answer(cold, answer)
        wanted = min(stored_tokens, (len(prompt) - 1) // reader.block_size * reader.block_size)
        assert answer.num_cached_tokens >= wanted, f"it loaded {answer.num_cached_tokens} tokens, not {wanted}"
        return answer


class Ours(Connector):
    name = "mooncake-conn"

    def __init__(self, cleanup, _):
        self.options = {"connector": {"pool": cleanup.enter_context(scratch_pool()), "capacity": CACHE_BYTES}}

    def ask(self, reader, prompt, cold, stored_tokens):
        reader.reset_prefix_cache()
        return assert_served(reader, prompt, cold, min(stored_tokens, len(prompt) - 1), max_tokens=ANSWER_TOKENS)


class Mooncake(Connector):
    name = "MooncakeStoreConnector"
    needs_namespace = True
    writer_holds_the_blocks = True
    why_missing = staticmethod(MooncakeStore.why_missing)

    def __init__(self, cleanup, network):
        store = MooncakeStore(network)
        _start(cleanup, store.master)
        settings = {
            "mode": "embedded",
            "protocol": "tcp",
            "metadata_server": "P2PHANDSHAKE",
            "master_server_address": store.address,
            "global_segment_size": CACHE_BYTES,
            "local_buffer_size": CACHE_BYTES,
        }
        file = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "mooncake.json")
        file.write_text(json.dumps(settings))
        # With the default queue, its TCP transport fails on a long prompt.
        variables = {"MOONCAKE_CONFIG_PATH": file, "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "32768"}
        # Each engine has its own folder for sockets, so their `lookup_rpc_port` need not differ.
        self.options = {**_transfer_config(self.name, {}), "env": variables}


class LmCache(Connector):
    name = "LMCacheMPConnector"
    needs_namespace = True
    survives_a_fork = False  # It imports numba, which breaks the start of a worker that inherits it.
    PORT = 5555

    @staticmethod
    def why_missing():
        installed = (LMCACHE_FOLDER / "installed.done").exists()
        return None if installed else "LMCache is not installed: run `python3 scripts/environment.py bench`"

    def __init__(self, cleanup, network):
        segment = f"bench-{secrets.token_hex(6)}"
        cleanup.callback(lambda: [os.unlink(file) for file in Path("/dev/shm").glob(f"*{segment}")])
        flags = (
            f"--host 127.0.0.1 --port {self.PORT} --http-host 127.0.0.1 --disable-observability --eviction-policy LRU "
            f"--l1-size-gb {CACHE_BYTES / 2**30} --no-l1-use-lazy --max-workers {len(os.sched_getaffinity(0))} "
            f"--supported-transfer-mode engine_driven --shm-name {segment}"
        )
        command = (sys.executable, LMCACHE_FOLDER / "bin/lmcache", "server", *flags.split())
        _start(cleanup, Program(network.near, self.PORT, *command))
        self.options = _transfer_config(self.name, {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": self.PORT})


def _bytes_read_from_files():
    from prometheus_client import REGISTRY

    samples = (sample for family in REGISTRY.collect() for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == "vllm:kv_offload_tiering_read_bytes_total")


class Offloading(Connector):
    name = "fs offloading tier"

    def __init__(self, cleanup, _):
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm"))
        settings = {
            "spec_module_path": "tests.benchmarks.offloading_on_cpu",
            "spec_name": "TieringOnCpu",
            "cpu_bytes_to_use": CACHE_BYTES,
            "secondary_tiers": [{"type": "fs", "root_dir": folder}],
        }
        self.options = _transfer_config("OffloadingConnector", settings)

    def ask(self, reader, *request):
        """Empties the reader's private CPU tier first, which holds whatever it has read before."""
        assert reader.call(lambda llm: llm.reset_prefix_cache(reset_connector=True))
        before = reader.run(_bytes_read_from_files)
        answer = super().ask(reader, *request)
        assert reader.run(_bytes_read_from_files) > before, "the hit did not come from the fs tier"
        return answer
