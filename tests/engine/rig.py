"""Real vLLM for tests and benchmarks: an offline `Engine` and an HTTP `Server`, each in its own process group."""

import itertools
import json
import socket
import sys
import time
import urllib.error
import urllib.request
from numbers import Integral

from tests.engine.answers import ROUNDING, Answer
from tests.engine.counts import parse_counts
from tests.engine.models import Model
from tests.engine.process import NEWEST, TIMEOUT_SECONDS, EngineError, Process

DEFAULT_OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 2560,
    "max_num_seqs": 16,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.1,
}

_llm = None  # Set in the engine's process only.


def _options(model, connector, kv_role, overrides):
    model = model if isinstance(model, Model) else Model(model)
    options = {"model": str(model.path), **DEFAULT_OPTIONS, **model.options}
    if connector is not None:
        options["kv_transfer_config"] = {
            "kv_connector": "MooncakeShmConnector",
            "kv_role": kv_role,
            "kv_connector_extra_config": json.loads(json.dumps(connector, default=str)),
        }
    return {**options, **overrides}


def _tolerance(options):
    return ROUNDING.get(options["dtype"], ROUNDING["bfloat16"])


def _act_as_on_a_gpu():
    from tests.engine import as_on_a_gpu

    as_on_a_gpu.install()


def _start_llm(options):
    from vllm import LLM

    global _llm
    _llm = LLM(**{"disable_log_stats": False, "use_tqdm_on_load": False, **options})
    return _llm.llm_engine.vllm_config.cache_config.block_size


def _call(function, *args, **kwargs):
    return function(_llm, *args, **kwargs)


def _exposition():
    import prometheus_client

    return prometheus_client.generate_latest().decode()


def _finish_jobs():
    """Saves end after their request, in steps that also bring their counts to the front end."""
    engine = _llm.llm_engine
    client = engine.engine_core
    if engine.has_unfinished_requests():
        return
    if core := getattr(client, "engine_core", None):
        while core.scheduler.has_requests() or core.batch_queue:
            engine.step()
        return
    while client.call_utility("has_work"):
        time.sleep(0.002)
    while not client.outputs_queue.empty():
        engine.step()


async def tell_if_busy(request, call_next):
    """A middleware for `vllm serve`. The core's reply follows the outputs of all its earlier steps."""
    from fastapi.responses import JSONResponse

    if request.url.path != "/is_busy":
        return await call_next(request)
    return JSONResponse(await request.app.state.engine_client.engine_core.call_utility_async("has_work"))


def _as_prompt(prompt):
    if isinstance(prompt, dict):
        return prompt
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt[0], Integral):
        return {"prompt_token_ids": [int(token) for token in prompt]}
    import torch

    return {"prompt_embeds": torch.as_tensor(prompt).to(_llm.llm_engine.model_config.dtype)}


def _generate(prompts, cache_salt, lora, sampling, tolerance):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    salt = {} if cache_salt is None else {"cache_salt": cache_salt}
    outputs = _llm.generate(
        [{**_as_prompt(prompt), **salt} for prompt in prompts],
        SamplingParams(**{"temperature": 0, "logprobs": 0, "ignore_eos": True, **sampling}),
        lora_request=lora and LoRARequest(lora.name, lora.id, str(lora.path), load_inplace=lora.load_inplace),
        use_tqdm=False,
    )
    answers = []
    for output in outputs:
        completion = output.outputs[0]
        if completion.finish_reason not in ("length", "stop"):
            raise RuntimeError(f"The request ended with {completion.finish_reason!r}")
        tokens = list(completion.token_ids)
        logprobs = [step[token].logprob for token, step in zip(tokens, completion.logprobs, strict=True)]
        seconds = output.metrics.first_token_latency
        answers.append(Answer(tokens, logprobs, output.num_cached_tokens, seconds, tolerance))
    return answers


class Engine(Process):
    """`vllm.LLM(model, **options)`. Raises EngineError, with the log, if it does not start.

    `connector` holds our connector's settings, and None means no connector. `multiprocess` gives the engine core and
    the worker their own processes, which is vLLM's default. `prepare` runs in the process before vLLM starts.
    On the newest release it runs `as_on_a_gpu`. An answer comes once the saves that it started have ended.
    """

    def __init__(
        self,
        model,
        connector=None,
        *,
        kv_role="kv_both",
        env=None,
        multiprocess=False,
        fresh=False,
        prepare=None,
        release=NEWEST,
        **options,
    ):
        mode = {"VLLM_ENABLE_V1_MULTIPROCESSING": int(multiprocess), "VLLM_ALLOW_INSECURE_SERIALIZATION": 1}
        super().__init__({**mode, **(env or {})}, fresh, release)
        self.options = _options(model, connector, kv_role, options)
        try:
            if release == NEWEST:
                self.run(_act_as_on_a_gpu)
            if prepare:
                self.run(prepare)
            self.block_size = self.run(_start_llm, self.options)
        except BaseException:
            self.close()
            raise

    def generate(self, prompt, **request):
        """The greedy answer to token ids, text, an array of prompt embeddings, or one of vLLM's prompt dicts."""
        return self.generate_batch([prompt], **request)[0]

    def generate_batch(self, prompts, *, max_tokens=8, cache_salt=None, lora=None, waits_for_saves=True, **sampling):
        sampling["max_tokens"] = max_tokens
        answers = self.run(_generate, prompts, cache_salt, lora, sampling, _tolerance(self.options))
        if waits_for_saves:
            self.run(_finish_jobs)
        return answers

    def call(self, function, *args, **kwargs):
        """Returns `function(llm, *args, **kwargs)` as run in the engine's process."""
        return self.run(_call, function, *args, **kwargs)

    def counts(self):
        """The connector's metrics so far, as `parse_counts` gives them. Subtract two to see what was added."""
        self.run(_finish_jobs)
        return parse_counts(self.run(_exposition))

    def reset_prefix_cache(self):
        """Empties vLLM's own cache, so that the next hit can only be a connector's."""
        assert self.call(lambda llm: llm.reset_prefix_cache()), "vLLM still holds blocks"


def command_line(options):
    """`LLM` keyword arguments as `vllm serve` flags."""
    arguments = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            arguments += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return arguments


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(arguments):
    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", "serve", *arguments]
    main()


class StatusError(EngineError):
    """A server answered with an error status."""

    def __init__(self, path, status, body, log):
        super().__init__(f"{path}: {status} {body}", log)
        self.status = status
        self.body = body


class Server(Process):
    """`vllm serve` on a loopback port, with the arguments of `Engine`."""

    def __init__(
        self,
        model,
        connector=None,
        *,
        kv_role="kv_both",
        env=None,
        fresh=False,
        prepare=None,
        release=NEWEST,
        **options,
    ):
        super().__init__(env, fresh, release)
        address = {"host": "127.0.0.1", "port": free_port(), "enable_prompt_tokens_details": True}
        self.options = _options(model, connector, kv_role, {**address, **options})
        self.url = f"http://127.0.0.1:{self.options['port']}"
        flags = command_line({**self.options, "model": None})
        self._saves_late = release == NEWEST
        try:
            if release == NEWEST:
                self.run(_act_as_on_a_gpu)
                flags += ["--middleware", f"{__name__}.{tell_if_busy.__name__}"]
            if prepare:
                self.run(prepare)
            self._send(_serve, [self.options["model"], *flags])
            self._wait_until_healthy()
        except BaseException:
            self.close()
            raise

    def get(self, path):
        with self._open(path) as response:
            return response.read().decode()

    def counts(self):
        self.wait_until_idle()
        return parse_counts(self.get("/metrics"))

    def wait_until_idle(self):
        while self._saves_late and json.loads(self.get("/is_busy")):
            time.sleep(0.002)

    def post(self, path, body=None):
        with self._open(path, body or {}) as response:
            return json.loads(response.read() or "null")

    def reset_prefix_cache(self):
        """Empties vLLM's own cache. The server needs VLLM_SERVER_DEV_MODE=1."""
        self.post("/reset_prefix_cache")

    def generate(self, prompt, **request):
        """The greedy answer to token ids or text. Other keywords, such as `cache_salt`, go in the request's body."""
        answer = self.stream(prompt, **request)
        self.wait_until_idle()
        return answer

    def stream(self, prompt, *, max_tokens=8, headers=None, hangs_up_after=None, **request):
        """As `generate`, beside other clients. It can hang up after so many of the server's events."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        body |= {"return_token_ids": True, "stream": True, "stream_options": {"include_usage": True}, **request}
        tokens, logprobs, usage, first_token_seconds, start = [], [], {}, None, time.perf_counter()
        with self._open("/v1/completions", body, headers) as response:
            events = (json.loads(line[5:]) for line in response if line.startswith(b"data: {"))
            for event in itertools.islice(events, hangs_up_after):
                if "error" in event:
                    raise EngineError(event["error"], self.log)
                first_token_seconds = first_token_seconds or time.perf_counter() - start
                usage = event.get("usage") or usage
                for choice in event["choices"]:
                    tokens += choice["token_ids"]
                    logprobs += choice["logprobs"]["token_logprobs"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return Answer(tokens, logprobs, cached, first_token_seconds, _tolerance(self.options))

    def _open(self, path, body=None, headers=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json", **(headers or {})})
        without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return without_proxies.open(request, timeout=TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            raise StatusError(path, error.code, error.read().decode(), self.log) from None

    def _wait_until_healthy(self):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            if self._connection.poll(0.1):
                self._result()
                raise EngineError("The server exited", self.log)
            try:
                self.get("/health")
                return
            except OSError:
                continue
        raise EngineError(f"The server was not ready in {TIMEOUT_SECONDS} s", self.log)
