"""Real SGLang servers: our first token against that of its `file` and `mooncake` backends, and their private memory.

Each server stores a document, and then reads it with SGLang's own caches flushed.
"""

import importlib.util
import re
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from tests.benchmarks.engine import random_tokens
from tests.benchmarks.figures import Report, in_turns, ratios, scratch_pool
from tests.benchmarks.loopback import loopback_only
from tests.benchmarks.mooncake_store import VARIABLES as MOONCAKE_VARIABLES
from tests.benchmarks.real_model import download_model
from tests.engine.answers import assert_same_answer
from tests.sglang import server
from tests.sglang.server import Server, with_settings
from tests.tiers.network import why_no_network
from tests.tiers.servers import MooncakeStore

NUM_HIT_TOKENS = 2048
NUM_TURNS = 11
HICACHE = {
    "enable_hierarchical_cache": True,
    "hicache_io_backend": "direct",
    "hicache_mem_layout": "page_first_direct",
    "hicache_storage_prefetch_policy": "wait_complete",
    "page_size": 16,
}
_MAPPING = re.compile(r"^\S+-\S+ (\S+) \S+ \S+ \S+ *(.*)\n(?s:.*?)^Rss: +(\d+)(?s:.*?)^Anonymous: +(\d+)", re.MULTILINE)


def private_mebibytes(engine):
    """The heaps of a server's processes, and the shared mappings that no other server can open."""
    kibibytes = 0
    for process_id in engine.process_ids():
        for mode, name, resident, anonymous in _MAPPING.findall(Path(f"/proc/{process_id}/smaps").read_text()):
            is_unnamed_shared = mode.endswith("s") and name.endswith("(deleted)") and "mckv." not in name
            kibibytes += int(resident if is_unnamed_shared else anonymous)
    return kibibytes / 1024


def mooncake_options(cleanup, folder):
    """Starts Mooncake Store, and makes its client importable from `folder`."""
    network = cleanup.enter_context(loopback_only())
    store = cleanup.enter_context(closing(MooncakeStore(network))).start()
    packages = Path(importlib.util.find_spec("mooncake").submodule_search_locations[0]).parent
    for entry in packages.glob("mooncake*"):
        if "mooncake_conn" not in entry.name:
            (folder / entry.name).symlink_to(entry)
    config = {
        "master_server_address": store.address,
        "local_hostname": "127.0.0.1",
        "metadata_server": "P2PHANDSHAKE",
        "protocol": "tcp",
        "global_segment_size": 0,
    }
    return HICACHE | {"hicache_storage_backend": "mooncake", "hicache_storage_backend_extra_config": config}


def measure(report, engines):
    for engine in engines.values():
        engine.wait()
    prompt = random_tokens(NUM_HIT_TOKENS + 1, seed=0)
    colds = {name: engine.generate(prompt, max_tokens=1) for name, engine in engines.items()}
    cold = colds["no backend"]

    def side(name):
        def first_token():
            if name != "no backend":
                engines[name].flush()
            answer = engines[name].generate(prompt, max_tokens=1)
            assert_same_answer(cold, answer)
            assert answer.num_cached_tokens == NUM_HIT_TOKENS, f"{name} hit {answer.num_cached_tokens} tokens"
            return answer.first_token_seconds

        return first_token

    sides = {name: side(name) for name in engines}
    in_turns(sides, 2)
    samples = in_turns(sides, NUM_TURNS)
    ours = samples.pop("ours")
    for name, theirs in samples.items():
        detail = f"{statistics.median(theirs) * 1e3:.0f} ms against our {statistics.median(ours) * 1e3:.0f}"
        if name == "no backend":
            detail += f"; {cold.first_token_seconds:.1f} s cold"
            report.add("first token: SGLang's own prefix hit / ours", ratios(theirs, ours), detail=detail)
        else:
            report.add(f"first token: {name} backend / ours", ratios(theirs, ours), ">= 1", detail=detail)
    for name, engine in engines.items():
        report.add(f"private memory, {name}", [private_mebibytes(engine)], unit="MiB")


def main():
    report = Report("sglang")
    if server.why_missing():
        report.skip("SGLang", server.why_missing())
        return
    model = download_model()
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        files = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench-sglang-", dir="/dev/shm"))
        packages = server.install_wheel(folder)
        options = {
            "no backend": {"page_size": 16},
            "ours": with_settings(pool=cleanup.enter_context(scratch_pool()), capacity="1GiB"),
            "file": HICACHE | {"hicache_storage_backend": "file", "served_model_name": "model"},
        }
        why_not = MooncakeStore.why_missing() or why_no_network()
        if why_not:
            report.skip("mooncake backend", why_not)
        else:
            options["mooncake"] = mooncake_options(cleanup, packages)
        variables = MOONCAKE_VARIABLES | {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": files}
        engines = {
            name: cleanup.enter_context(closing(Server(model, [packages], variables, **each)))
            for name, each in options.items()
        }
        measure(report, engines)


if __name__ == "__main__":
    main()
