"""A prefill server and a decoder behind a real vllm-router."""

import json
import os
import re
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.conftest import require
from tests.engine.answers import random_prompt
from tests.engine.counts import wait_until
from tests.engine.process import ROOT, environment
from tests.engine.rig import free_port
from tests.engine.test_examples import finish, pools, started

ROUTER_FOLDER = ROOT / ".deps/router"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def router_variables():
    require((ROUTER_FOLDER / "installed.done").exists(), "vllm-router is not installed: `make test` sets it up")
    current = environment()
    return {
        "PATH": f"{current['PATH']}{os.pathsep}{ROUTER_FOLDER / 'bin'}",
        "PYTHONPATH": os.pathsep.join(filter(None, [current.get("PYTHONPATH"), str(ROUTER_FOLDER)])),
    }


def is_healthy(url):
    with suppress(OSError), OPENER.open(f"{url}/health", timeout=10):
        return True
    return False


def complete(url, model, prompt):
    body = {"model": model, "prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with OPENER.open(request, timeout=300) as response:
        reply = json.load(response)
    cached_tokens = (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    return reply["choices"][0]["logprobs"]["token_logprobs"], cached_tokens


def test_the_decoder_gets_every_full_block_beside_other_traffic(
    start_server, llama, reference, pool_dir, router_variables
):
    settings = {"directory": pool_dir, "capacity": "6MiB"}  # About 5,000 tokens.
    producer, decoder = (start_server(llama, settings, kv_role=role) for role in ("kv_producer", "kv_consumer"))
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    flags += f" --vllm-pd-disaggregation --prefill {producer.url} --decode {decoder.url} --log-level error"
    url = f"http://127.0.0.1:{port}"
    prompts = [random_prompt(length, seed=length) for length in (40, 333, 1003, 1024, 700, 900)]
    with started("vllm-router", *flags.split(), env=router_variables), ThreadPoolExecutor() as threads:
        wait_until(lambda: is_healthy(url), "the router")
        traffic = [threads.submit(producer.stream, random_prompt(800, seed), max_tokens=1) for seed in range(1, 13)]
        for prompt in prompts:
            cold = reference.generate(prompt)
            # Gateways bill by the cached tokens, and these prompts are new.
            assert complete(url, str(llama.path), prompt) == (pytest.approx(cold.logprobs, abs=cold.tolerance), 0)
        for request in traffic:
            request.result()
        counts = decoder.counts()
        again = random_prompt(100, seed=100)
        assert [complete(url, str(llama.path), again)[1] for _ in range(2)] == [0, 96]
    assert (counts["handoffs"], counts["handoff_recomputed_tokens"]) == (len(prompts), 0)
    assert counts["hit_tokens"] == sum(min(len(prompt) // 32 * 32, len(prompt) - 1) for prompt in prompts)


def test_the_example_hands_a_prompt_over_and_cleans_up(llama, router_variables):
    require(shutil.which("curl"), "curl is not installed")
    ports = {f"{name}_PORT": free_port() for name in ("PREFILL", "DECODE", "ROUTER", "ROUTER_METRICS")}
    arguments = (llama.path, "--block-size", "32", "--distributed-executor-backend", "uni")
    with started(ROOT / "examples/prefill_decode.sh", *arguments, env=router_variables | ports) as script:
        output = finish(script)
    num_tokens = int(re.search(r"The prompt has (\d+) tokens", output)[1])
    counts = dict(re.findall(r"(\w+_tokens|handoffs) (\d+)", output))
    assert counts == {"handoffs": "1", "hit_tokens": str(num_tokens // 32 * 32), "handoff_recomputed_tokens": "0"}
    assert not pools(f"handoff-{script.pid}.")
