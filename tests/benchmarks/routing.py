"""Sessions on two servers behind vllm-router: one pool, against sticky routing to private caches of that total size.

The model is tiny and random, since only hit rates are measured. Requests go one at a time.
"""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from mooncake_conn import Pool
from tests.benchmarks.figures import Report, scratch_pool
from tests.benchmarks.real_model import Server
from tests.engine.answers import random_prompt
from tests.engine.models import make_model
from tests.engine.rig import free_port

ROUTER_FOLDER = Path(__file__).parents[2] / ".deps/router"
BLOCK_TOKENS = 32
BLOCK_BYTES = 32 << 10
OWN_BLOCKS = (64, 16)  # Of each server that uses the pool.
POOL_BLOCKS = 256
NUM_TURNS = 10
NUM_REQUESTS = 640  # Of each case. The first half warms up.
# A session gains a block with each turn, so on average it has about 6.5.
LOADS = {"below the pool's size": 28, "above the pool's size": 72}


def workload(num_sessions, is_random, seed):
    """Yields each request's session and prompt. A session that has ended gives way to a new one."""
    generator = random.Random(seed)
    names = itertools.count(seed * 10_000)
    sessions = [[next(names), generator.randrange(NUM_TURNS)] for _ in range(num_sessions)]
    for number in range(NUM_REQUESTS):
        session = generator.choice(sessions) if is_random else sessions[number % num_sessions]
        name, turn = session
        yield name, random_prompt((NUM_TURNS + 2) * BLOCK_TOKENS, seed=name)[: (turn + 2) * BLOCK_TOKENS + 1]
        session[:] = [name, turn + 1] if turn + 1 < NUM_TURNS else [next(names), 0]


def post(url, body, headers):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json", **headers})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
        return json.load(response)


@contextmanager
def router(servers, policy):
    """Yields a function that sends a session's prompt, and returns the answer and the tokens that were cached."""
    port = free_port()
    flags = ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    flags += ["--policy", policy, "--worker-startup-check-interval", 1, "--worker-urls", *(s.url for s in servers)]

    def send(session, prompt, salt="none"):
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 1, "temperature": 0, "cache_salt": salt}
        reply = post(f"http://127.0.0.1:{port}/v1/completions", body, {"X-Session-ID": str(session)})
        return reply["choices"][0]["text"], (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-m", "vllm_router.launch_router", *map(str, flags)]
    variables = os.environ | {"NO_PROXY": "*", "PYTHONPATH": str(ROUTER_FOLDER)}
    with subprocess.Popen(command, env=variables, **quiet) as process:
        try:
            for attempt in itertools.count():
                try:
                    send("probe", [1])
                    break
                except OSError:
                    assert attempt < 100, "The router did not start."
                    time.sleep(0.2)
            yield send
        finally:
            process.terminate()


def serve(send, requests):
    """Returns the answers, and the share of the later requests' tokens that any cache had."""
    replies = [send(*request) for request in requests]
    half = len(requests) // 2
    num_tokens = sum(len(prompt) for _, prompt in requests[half:])
    return [text for text, _ in replies], sum(cached for _, cached in replies[half:]) / num_tokens


def compare(report, own_blocks):
    with ExitStack() as stack:
        model = make_model(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        name = stack.enter_context(scratch_pool())

        def start(connector, num_blocks):
            options = {"block_size": BLOCK_TOKENS, "max_model_len": 512, "served_model_name": "tiny"}
            options["num_gpu_blocks_override"] = num_blocks + 1  # vLLM keeps one for padding.
            return [stack.enter_context(closing(Server(model, connector, **options))) for _ in range(2)]

        # The pool's header and its rounding to pages are an eighth of so small a block, and 0.2% of a real one.
        settings = {"pool": name, "capacity": POOL_BLOCKS * (BLOCK_BYTES + 4096) * 65 // 64 + (128 << 10)}
        ours = start(settings, own_blocks)
        private = stack.enter_context(router(start(None, own_blocks + POOL_BLOCKS // 2), "consistent_hash"))
        sides = {policy: stack.enter_context(router(ours, policy)) for policy in ("consistent_hash", "round_robin")}
        seeds = itertools.count(1)
        for (load, num_sessions), is_random in itertools.product(LOADS.items(), (False, True)):
            requests = list(workload(num_sessions, is_random, next(seeds)))
            expected, baseline = serve(private, requests)
            for policy, send in sides.items():
                with Pool(name) as pool:
                    pool.clear()
                # Each side gets other hashes for the same prompts, so that the servers' own caches start cold.
                salt = f"{policy} {load} {is_random}"
                answers, hit_rate = serve(lambda *request, send=send, salt=salt: send(*request, salt), requests)
                assert answers == expected
                case = f"{own_blocks} own blocks, {policy}, {load}, {'at random' if is_random else 'in turn'}"
                report.add(case, [100 * hit_rate], f">= {100 * baseline:.1f}", "%", detail="the target is sticky's")


def main():
    report = Report("routing")
    for own_blocks in OWN_BLOCKS:
        compare(report, own_blocks)


if __name__ == "__main__":
    main()
