"""Two servers of the newest vLLM on one small pool, under overlapping requests and all that an operator may do.

Every answer is compared with that of an engine with no connector.
"""

import http.client
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from mooncake_conn import Pool
from mooncake_conn.pool.admin.audit import audit
from tests.cli.program import Program
from tests.engine.answers import random_prompt
from tests.engine.counts import parse_metric
from tests.engine.models import make_model
from tests.engine.process import EngineError
from tests.engine.rig import Engine, Server

ARCHITECTURES = ("llama", "gemma2")
NUM_CLIENTS = 16
NUM_DOCUMENTS = 12
NUM_PROMPTS = 160
ANSWER_LENGTHS = (1, 2, 2, 3, 12)
ABORT_SHARE = 0.1
REQUESTS_PER_FAULT = 25
FAULTS = ("reset", "reset running requests", "pause", "clear") * 3 + ("kill",)
# The documents do not fit in the pool, and the clients' requests do not fit in an engine.
CAPACITY = "6MiB"
OPTIONS = {"num_gpu_blocks_override": 64, "max_model_len": 1024, "max_num_batched_tokens": 256}


def make_prompts(rng):
    """Each is the head of a document and a tail of its own. Some heads are long enough for an engine to wait for."""
    return [
        random_prompt(rng.randrange(32, 900), seed=rng.randrange(NUM_DOCUMENTS))
        + random_prompt(rng.choice((0, 1, 20, 60)), seed=NUM_DOCUMENTS + number)
        for number in range(NUM_PROMPTS)
    ]


def check_answer(cold, answer):
    """Batches round differently, so two tokens that are equally likely may swap. All before that must agree."""
    for position, (token, logprob) in enumerate(zip(answer.tokens, answer.logprobs, strict=True)):
        assert abs(logprob - cold.logprobs[position]) <= cold.tolerance, f"A wrong answer: {answer}, not {cold}"
        if token != cold.tokens[position]:
            return "near ties"
    return "equal answers"


class Soak:
    def __init__(self, cleanup, model, folder, seed):
        self.totals = Counter()
        self._cleanup = cleanup
        self._model = model
        self._folder = folder
        self._rng = random.Random(seed)
        self._lock = threading.Lock()
        self._killed = set()
        prompts = make_prompts(self._rng)
        with Engine(model, enable_prefix_caching=False) as plain:
            colds = plain.generate_batch(prompts, max_tokens=max(ANSWER_LENGTHS))
        self._cases = list(zip(prompts, colds, strict=True))
        self._servers = [self._start(), self._start()]

    def run(self, num_requests):
        with ThreadPoolExecutor(NUM_CLIENTS) as clients:
            requests = [clients.submit(self._ask, random.Random(self._rng.random())) for _ in range(num_requests)]
            try:
                faults = iter(self._rng.sample(FAULTS, len(FAULTS)) * num_requests)
                for number, request in enumerate(requests, 1):
                    request.result()
                    if number % REQUESTS_PER_FAULT == 0:
                        self._cause(next(faults))
            finally:
                clients.shutdown(wait=False, cancel_futures=True)
        for server in self._servers:
            server.wait_until_idle()
            assert parse_metric(server.get("/metrics"), "vllm:kv_cache_usage_perc") == 0, "Blocks are still held."
            self._take_counts(server)

    def _start(self):
        settings = {"directory": self._folder, "capacity": CAPACITY}
        return self._cleanup.enter_context(Server(self._model, settings, env={"VLLM_SERVER_DEV_MODE": 1}, **OPTIONS))

    def _ask(self, rng):
        prompt, cold = rng.choice(self._cases)
        hangs_up_after = rng.randrange(3) if rng.random() < ABORT_SHARE else None
        length = rng.choice(ANSWER_LENGTHS) if hangs_up_after is None else max(ANSWER_LENGTHS)
        with self._lock:
            server = rng.choice([each for each in self._servers if each not in self._killed])
        try:
            answer = server.stream(prompt, max_tokens=length, hangs_up_after=hangs_up_after)
            assert hangs_up_after is not None or len(answer.tokens) == length, f"Cut short: {answer}"
        except (OSError, http.client.HTTPException, EngineError, AssertionError):
            if server not in self._killed:
                raise
            outcome = "requests to a killed server"
        else:
            outcome = check_answer(cold, answer)
        with self._lock:
            self.totals[outcome] += 1
            self.totals["aborts"] += hangs_up_after is not None

    def _cause(self, fault):
        index = self._rng.randrange(len(self._servers))
        server = self._servers[index]
        if fault == "clear":
            Program("--directory", self._folder).run("clear", "--yes")
        elif fault == "pause":
            server.post("/pause?mode=keep")
            time.sleep(0.2)
            server.post("/resume")
        elif fault == "kill":
            self._take_counts(server)
            with self._lock:
                self._killed.add(server)
            server.kill()
            self._servers[index] = self._start()
        else:
            server.post(f"/reset_prefix_cache?reset_running_requests={fault != 'reset'}")
        with self._lock:
            self.totals[f"faults: {fault}"] += 1

    def _take_counts(self, server):
        assert not server.messages("ERROR"), server.log
        metrics = server.get("/metrics")
        assert parse_metric(metrics, "vllm:mooncake_conn_sharing") == 1, server.log
        with self._lock:
            self.totals["preemptions"] += int(parse_metric(metrics, "vllm:num_preemptions_total"))
            for name in ("hit_tokens", "failed_loads", "waits"):
                self.totals[name] += int(parse_metric(metrics, f"vllm:mooncake_conn_{name}_total"))


def run(folder, num_requests, seed):
    for architecture in ARCHITECTURES:
        start = time.monotonic()
        pool_folder = folder / architecture
        with ExitStack() as cleanup:
            model = make_model(cleanup.enter_context(tempfile.TemporaryDirectory()), architecture)
            soak = Soak(cleanup, model, pool_folder, seed)
            soak.run(num_requests // len(ARCHITECTURES))
        counts = ", ".join(f"{name} {count:,}" for name, count in sorted(soak.totals.items()))
        print(f"Two {architecture} servers, in {time.monotonic() - start:.0f} s: {counts}")
        for name in ("equal answers", "aborts", "preemptions", "hit_tokens", "faults: kill"):
            assert soak.totals[name], f"No {name}, so this run proves too little. Give it more --requests."
        with Pool(directory=pool_folder) as pool:
            assert audit(pool._store.attach(), fix=True).problems == []
