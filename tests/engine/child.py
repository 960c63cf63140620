"""What runs in the rig's own processes: the fork server, and the call loop of each child."""

import gc
import importlib
import os
import pickle
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

PRELOADED = (
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.engine.core",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.core.sched.async_scheduler",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.distributed.elastic_ep.elastic_execute",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.transformers.causal",
    "transformers.models.llama.modeling_llama",
)


def end_with_parent(connection):
    """The test's end of the socket closes however the test ends, so no engine outlives it."""
    hang_up = select.poll()
    hang_up.register(connection, select.POLLRDHUP)
    hang_up.poll()
    os.killpg(0, signal.SIGKILL)


def answer_calls(descriptor):
    import cloudpickle

    os.setsid()
    connection = Connection(descriptor)
    # A copy held by one of vLLM's processes would hide this one's death from the test.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=connection.close)
    log_path, variables = connection.recv()
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(variables)
    threading.Thread(target=end_with_parent, args=(connection,), daemon=True).start()
    connection.send(os.getpid())
    while True:
        call = connection.recv_bytes()
        try:
            reply = cloudpickle.dumps((pickle.loads(call)(), None))
        except BaseException:
            reply = pickle.dumps((None, traceback.format_exc()))
        sys.stdout.flush()
        connection.send_bytes(reply)


def do_common_start_up():
    """Runs once two steps that are the same in every engine, and that visit every module or every logger."""
    from vllm.config.logging import LoggingConfig
    from vllm.logger import configure_logging
    from vllm.platforms import current_platform

    current_platform.register_triton_kernel_overrides()
    type(current_platform).register_triton_kernel_overrides = classmethod(lambda _: None)
    configure_logging(LoggingConfig())


def serve_forks(descriptor):
    import vllm.envs
    import vllm.model_executor.models.registry

    for module in PRELOADED:
        with suppress(ImportError):  # Only a head start: another vLLM may name its modules differently.
            importlib.import_module(module)
    with suppress(ImportError, AttributeError):
        do_common_start_up()
    # On a CPU vLLM spawns its engine core and workers, and each would import everything again.
    vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"
    # vLLM inspects each new architecture in another interpreter, to keep CUDA out of this one. That takes 15 s.
    vllm.model_executor.models.registry._run_in_subprocess = lambda inspect: inspect()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=descriptor)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            try:
                requests.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                answer_calls(descriptors[0])
            finally:
                os._exit(1)
        os.close(descriptors[0])
    os._exit(0)


if __name__ == "__main__":
    {"fork-server": serve_forks, "child": answer_calls}[sys.argv[1]](int(sys.argv[2]))
