"""Real SGLang on a CPU, in the environment that `make test` sets up, with our package installed from a wheel."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

from tests.engine.answers import ROUNDING, Answer
from tests.engine.counts import parse_counts

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = ROOT / ".deps/sglang"
SHIMS = Path(__file__).parent / "shims"
TIMEOUT_SECONDS = 600
FORKING = {"FORK_SGLANGS_PROCESSES": "1"}  # Halves the cost of a start: see the shims.
ADMIN_KEY = "test-admin-key"
OUR_FLAG = {"radix_cache_backend": "mooncake-conn"}
CPU_OPTIONS = {"device": "cpu", "attention_backend": "torch_native", "max_total_tokens": 4096, "dtype": "float32"}


def why_missing():
    return None if (ENVIRONMENT / "installed.done").exists() else "SGLang is not installed: `make test` sets it up"


def install_wheel(folder):
    """Builds a wheel of the checkout as it is now, and installs it alone. Returns the folder for PYTHONPATH."""
    skipped = shutil.ignore_patterns(".*", "build", "docs", "tests", "*.egg-info", "*.so", "__pycache__")
    shutil.copytree(ROOT, folder / "source", ignore=skipped)
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, folder / "source"], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", folder / "site", *folder.glob("*.whl")], check=True)
    return folder / "site"


def variables(*import_path):
    """The environment of a process that imports SGLang. It stays on loopback."""
    ours = {
        "PATH": f"{ENVIRONMENT / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "PYTHONPATH": os.pathsep.join(map(str, [SHIMS, *import_path])),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "TORCH_COMPILE_DISABLE": "1",
        "TORCH_EXTENSIONS_DIR": str(ENVIRONMENT / "extensions"),  # Its block hash is compiled once, for all runs.
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_CPU_OMP_THREADS_BIND": "0|1",  # Without its CPU kernels nothing is bound, but each rank needs an entry.
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    return {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"} | ours


def with_settings(**settings):
    """The options that select us."""
    return OUR_FLAG | {"unified_cache_external_linker_config": {"linker_extra_config": settings}}


def as_answer(reply, seconds=0.0, dtype="float32"):
    logprobs, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
    return Answer(list(tokens), list(logprobs), reply["meta_info"]["cached_tokens"], seconds, ROUNDING[dtype])


def generation(prompt, max_tokens=8, **request):
    sampling = {"temperature": 0, "max_new_tokens": max_tokens, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, **request}


class Program:
    """A command in SGLang's environment, and all the processes that it starts."""

    def __init__(self, command, import_path, extra_variables=None):
        self._scratch = Path(tempfile.mkdtemp(prefix="sglang-"))
        self._log_path = self._scratch / "log"
        # A killed SGLang leaves its sockets and metrics behind.
        own = {"TMPDIR": str(self._scratch), "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._scratch}/ranks"}
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                # setpriv ends it with the tests, however they end.
                ["setpriv", "--pdeathsig", "KILL", ENVIRONMENT / "bin" / command[0], *command[1:]],
                cwd=self._scratch,
                env=variables(*import_path) | own | (extra_variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def messages(self, text=""):
        """The lines with this text that mooncake-conn has logged."""
        return [line for line in re.findall(r"\] mooncake-conn: (.*)", self.log) if text in line]

    def process_ids(self):
        found = []
        for folder in Path("/proc").iterdir():
            with suppress(OSError, ValueError):
                state, _, group = (folder / "stat").read_text().rpartition(")")[2].split()[:3]
                if int(group) == self.process.pid and state not in "ZX":
                    found.append(int(folder.name))
        return found

    def kill(self):
        leftovers = self._own_segments()
        if self.process_ids():
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        while self.process_ids():
            time.sleep(0.01)
        for segment in leftovers:
            segment.unlink(missing_ok=True)

    def close(self):
        self.kill()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _own_segments(self):
        """SGLang's queues, semaphores and load reports, which it cannot remove when killed."""
        inodes = set()
        for process_id in self.process_ids():
            with suppress(OSError):
                lines = Path(f"/proc/{process_id}/maps").read_text().splitlines()
                inodes.update(int(line.split()[4]) for line in lines if " /dev/shm/" in line)
        with os.scandir("/dev/shm") as entries:
            return [Path(entry) for entry in entries if entry.inode() in inodes and not entry.name.startswith("mckv.")]


class Server(Program):
    """`sglang serve`. Options are named as in Python. Call `wait` before anything else."""

    def __init__(self, model, import_path, extra_variables=None, **options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        serving = {"host": "127.0.0.1", "port": self.port, "admin_api_key": ADMIN_KEY, "enable_metrics": True}
        # An idle scheduler would otherwise take a whole core.
        self._options = CPU_OPTIONS | serving | {"skip_server_warmup": True, "sleep_on_idle": True} | options
        command = ["sglang", "serve", str(model)]
        for name, value in self._options.items():
            command.append(f"--{name.replace('_', '-')}")
            if value is not True:
                command.append(json.dumps(value) if isinstance(value, dict) else str(value))
        super().__init__(command, import_path, extra_variables)

    def wait(self):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while "ready to roll" not in self.log or not self._answers():
            assert self.process.poll() is None and time.monotonic() < deadline, f"SGLang did not start:\n{self.log}"
            time.sleep(0.1)
        return self

    def call(self, path, body=None):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}/{path}", data, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=TIMEOUT_SECONDS) as reply:
            return reply.read().decode()

    def generate(self, prompt, **request):
        start = time.perf_counter()
        reply = self.call("generate", generation(prompt, **request))
        return as_answer(json.loads(reply), time.perf_counter() - start, self._options["dtype"])

    def flush(self):
        """Empties SGLang's own cache, once its saves have ended."""
        self.call(f"flush_cache?timeout={TIMEOUT_SECONDS}", {})

    def counts(self):
        return parse_counts(self.call("metrics").replace("sglang:mooncake_conn_", "vllm:mooncake_conn_"))

    def _answers(self):
        with suppress(urllib.error.URLError):
            return self.call("model_info")
        return None
