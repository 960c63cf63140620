"""Two vLLM engines, each in its own process: one reads a long document, and the other answers from the pool.

Run it with `make demo`, or with any Python that has vLLM and mooncake-conn.
"""

import argparse
import json
import os
import random
import secrets
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from fetch_model import MODEL, fetch_model

PROMPT_TOKENS = 2048
QUESTION = "What is the name of the lighthouse keeper's cat?"
WARNING = "Block hashes are not reproducible"
ENGINE_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "PYTHONUNBUFFERED": "1"}
ENGINE_DEFAULTS = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Automatic binding makes a CPU engine many times slower on a small or busy machine.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


def logbook(seed):
    """An endless lighthouse logbook, the same in every process."""
    choose = random.Random(seed).choice
    yield "Logbook of the Skerry Point lighthouse. The lighthouse keeper's cat is named Biscuit.\n"
    for day in range(1, 10_000):
        weather = choose(["Fog until noon", "A gale from the west", "Calm and clear", "Sleet all day", "Heavy swell"])
        ship = choose(["A trawler", "The mail boat", "A tanker", "The ferry", "A schooner"])
        chore = choose(["polished the lens", "painted the railing", "mended the nets", "oiled the clockwork"])
        yield f"Day {day}. {weather}. {ship} passed at {choose(range(1, 13))} o'clock. The keeper {chore}.\n"


def write_prompt(tokenizer, seed):
    """The logbook and a question, as token ids that fill whole blocks: only whole blocks are shared."""
    chat = [{"role": "user", "content": f"<logbook>\n\n{QUESTION}"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    before, after = (tokenizer.encode(part, add_special_tokens=False) for part in text.split("<logbook>"))
    document, entries = [], logbook(seed)
    while len(document) < PROMPT_TOKENS:
        document += tokenizer.encode(next(entries), add_special_tokens=False)
    return before + document[: PROMPT_TOKENS - len(before) - len(after)] + after


def engine_process(model, pool, algorithm, folder):
    """One engine. The kv_transfer_config is all that mooncake-conn needs."""
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        kv_transfer_config={
            "kv_connector": "MooncakeShmConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"pool": pool, "capacity": "1GiB"},
        },
        prefix_caching_hash_algo=algorithm,
        dtype="float32",
        enforce_eager=True,
        max_num_batched_tokens=256,  # An engine waits for another only while blocks keep arriving.
        max_model_len=PROMPT_TOKENS + 256,
        kv_cache_memory_bytes=1 << 28,
        gpu_memory_utilization=0.1,
        disable_log_stats=False,
    )
    # The first request of any engine pays for one-time set-up, which would blur the comparison.
    llm.generate("Good morning to you.", SamplingParams(temperature=0, max_tokens=2))
    Path(folder, "ready.json").write_text("{}")
    for line in sys.stdin:  # Each names a logbook.
        prompt = {"prompt_token_ids": write_prompt(llm.get_tokenizer(), seed=int(line))}
        [output] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=32))
        answer = {
            "seconds": output.metrics.first_token_latency,
            "reused": min(output.num_cached_tokens, PROMPT_TOKENS - 1),  # vLLM always computes the last one.
            "tokens": list(output.outputs[0].token_ids),
            "text": output.outputs[0].text.strip(),
        }
        Path(folder, "draft").write_text(json.dumps(answer))
        Path(folder, "draft").rename(Path(folder, f"{int(line)}.json"))
    llm.llm_engine.engine_core.shutdown()  # So that the connector can finish its saves.


class Engine:
    """Runs `engine_process` in a new interpreter, until `cleanup` ends it."""

    def __init__(self, cleanup, name, model, pool, algorithm="sha256"):
        self.name = name
        self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        variables = {**ENGINE_DEFAULTS, **os.environ, **ENGINE_ENVIRONMENT}
        variables.pop("PYTHONHASHSEED", None)  # The engines agree on no seed.
        command = [sys.executable, __file__, "--model", model, "--engine", pool, algorithm, self._folder]
        with (self._folder / "log").open("w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "text": True}
            self._process = subprocess.Popen(command, env=variables, start_new_session=True, **streams)
        cleanup.callback(self._kill)

    def wait_until_ready(self):
        self._wait_for("ready.json", f"starting vLLM for {self.name}")

    def ask(self, logbook_number):
        with suppress(BrokenPipeError):  # Waiting for the answer shows why the engine has gone.
            print(logbook_number, file=self._process.stdin, flush=True)

    def answer(self, logbook_number):
        answer = json.loads(self._wait_for(f"{logbook_number}.json", f"{self.name} is answering").read_text())
        print(f"    {self.name} answers:     {answer['text']!r}")
        print(f"      first token: {answer['seconds']:.3f} s")
        print(f"      reused:      {answer['reused']:,} of {PROMPT_TOKENS:,} tokens")
        return answer

    def exit(self):
        self._process.communicate()

    def messages(self):
        lines = self._log_lines()
        return [line.partition("mooncake-conn: ")[2] for line in lines if "mooncake-conn: " in line]

    def _log_lines(self):
        return (self._folder / "log").read_text(errors="replace").splitlines()

    def _wait_for(self, file_name, activity):
        file = self._folder / file_name
        start = time.monotonic()
        next_line_at = 0
        while not file.exists():
            if self._process.poll() is not None:
                sys.exit("\n".join([*self._log_lines()[-40:], "", "The engine failed. The end of its log is above."]))
            seconds = int(time.monotonic() - start)
            if sys.stdout.isatty():
                print(f"\r\033[K    {activity} ... {seconds} s", end="", flush=True)
            elif seconds >= next_line_at:
                print(f"    {activity} ... {seconds} s")
                next_line_at += 15
            time.sleep(0.2)
        if sys.stdout.isatty():
            print("\r\033[K", end="")
        return file

    def _kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def show(label, message):
    print(textwrap.fill(message, 100, initial_indent=f"    {label}", subsequent_indent=" " * 6, break_on_hyphens=False))


def compare(computed, loaded):
    if not loaded["reused"]:
        sys.exit("Nothing was reused. The log lines above say why.")
    if computed["tokens"] != loaded["tokens"]:
        sys.exit("The answers differ.")


def demonstrate(cleanup, model, pool):
    print(f"Question: {QUESTION}\n")
    print(f"1/3 Engines A and B, two processes, get one logbook of {PROMPT_TOKENS:,} tokens at the same instant.")
    first, second = engines = [Engine(cleanup, name, model, pool) for name in "AB"]
    for engine in engines:
        engine.wait_until_ready()
        for message in engine.messages():
            show(f"{engine.name} logs: ", message)
    for engine in engines:
        engine.ask(0)
    answers = sorted((engine.answer(0) for engine in engines), key=lambda answer: answer["reused"])
    compare(*answers)
    num_computed = sum(PROMPT_TOKENS - answer["reused"] for answer in answers)
    print(f"One waited for the other, so together they computed {num_computed:,} tokens, not {2 * PROMPT_TOKENS:,}.\n")

    print("2/3 A reads another logbook, answers, and exits. Then B gets the same prompt.")
    first.ask(1)
    computed = first.answer(1)
    first.exit()
    second.ask(1)
    loaded = second.answer(1)
    second.exit()
    compare(computed, loaded)
    print(f"The answers agree, and B's first token came {computed['seconds'] / loaded['seconds']:.0f} times sooner.\n")

    print("3/3 Engine C uses xxhash with no PYTHONHASHSEED, so it could never share. Its log says so:")
    third = Engine(cleanup, "C", model, pool, "xxhash")
    third.wait_until_ready()
    third.exit()
    warning = next((message for message in third.messages() if WARNING in message), None)
    if warning is None:
        sys.exit("Engine C did not warn.")
    show("", warning)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a small chat model (default: %(default)s)")
    parser.add_argument("--engine", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.engine:
        engine_process(arguments.model, *arguments.engine)
        return

    from mooncake_conn import Pool

    sys.stdout.reconfigure(line_buffering=True)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    pool = f"demo-{secrets.token_hex(4)}"
    try:
        print(f"Model: {arguments.model}")
        model = fetch_model(arguments.model)
        with ExitStack() as cleanup:
            cleanup.callback(print, "\nRemoved the demo's pool.")
            cleanup.callback(Pool(pool).destroy)
            demonstrate(cleanup, model, pool)
    except KeyboardInterrupt:
        sys.exit("\nInterrupted.")


if __name__ == "__main__":
    main()
