"""A second engine's first token on a hit, with each connector: python -m tests.benchmarks.peers

For each connector one engine computes the prompt, and another one then answers it again and again with its own prefix
cache emptied. All readers have the same options, and start their processes as vLLM does by default. Every answer must
equal that of an engine with no connector, in tokens and log-probabilities. A figure is the peer's time divided by ours.
"""

import argparse
import functools
import os
import socket
import statistics
import sys
import time
from contextlib import ExitStack

from tests.benchmarks.connectors import ANSWER_TOKENS, VARIABLES, LmCache, Mooncake, Offloading, Ours
from tests.benchmarks.figures import Report, in_turns, ratios
from tests.benchmarks.loopback import loopback_only
from tests.benchmarks.real_model import Engine, download_model
from tests.engine.answers import random_prompt
from tests.engine.process import CPU_BUILD, EngineError, Process
from tests.tiers.network import why_no_network

PEERS = {"mooncake": Mooncake, "lmcache": LmCache, "fs": Offloading}
ON_BOUNDARY, OFF_BOUNDARY = "on a boundary", "off a boundary"
# vLLM's processes spin for a second after their last message, and would take a core from the next side.
SETTLE_SECONDS = 1.2


class Comparison:
    def __init__(self, model, options, engine_options, cases):
        self._options = options
        self._engine = functools.partial(Engine, model, multiprocess=True, **engine_options)
        lengths = {ON_BOUNDARY: options.tokens, OFF_BOUNDARY: options.tokens + options.tail}
        self._prompts = {case: random_prompt(lengths[case]) for case in cases}
        self._readers, self._first_reads, self._loaded = {}, {}, {}
        with self._engine() as engine:
            if options.tokens % engine.block_size or not 0 < options.tail < engine.block_size:
                sys.exit(f"--tokens must be whole blocks of {engine.block_size}, and --tail must be part of one")
            self._cold = {case: engine.generate(each, max_tokens=ANSWER_TOKENS) for case, each in self._prompts.items()}

    def add(self, kind, network):
        """Writes the prompt with one engine, and reads it once with another. Returns the ExitStack that ends them."""
        print(f"Starting {kind.name}", flush=True)
        with ExitStack() as cleanup:
            connector = kind(cleanup, network)
            writer = cleanup.enter_context(self._engine(fresh=not connector.survives_a_fork, **connector.options))
            writer.generate(self._prompts[OFF_BOUNDARY], max_tokens=ANSWER_TOKENS)
            reader = cleanup.enter_context(self._engine(fresh=True, **connector.options))
            for engine in (writer, reader):  # This ends the writer's saves, and warms the reader up.
                engine.generate(random_prompt(self._options.tail, seed=1))
            first_reads = [self._time(connector, reader, case) for case in self._prompts]
            self._first_reads[kind.name] = first_reads[0]
            if not connector.writer_holds_the_blocks:
                writer.kill()
            self._readers[kind.name] = connector, reader
            return cleanup.pop_all()

    def measure(self, report, target):
        for case in self._prompts:
            sides = {name: functools.partial(self._time, *each, case) for name, each in self._readers.items()}
            self._add_figures(report, case, in_turns(sides, self._options.repeats), target)
        firsts = {name: [self._first_reads[name]] for name in self._readers}
        self._add_figures(report, next(iter(self._prompts)), firsts, None, prefix="first read, ")

    def _time(self, connector, reader, case):
        time.sleep(SETTLE_SECONDS)
        answer = connector.ask(reader, self._prompts[case], self._cold[case], self._options.tokens)
        self._loaded[connector.name, case] = answer.num_cached_tokens
        return answer.first_token_seconds

    def _add_figures(self, report, case, samples, target, prefix=""):
        def describe(name):
            return f"{statistics.median(samples[name]) * 1e3:.0f} ms with {self._loaded[name, case]} tokens cached"

        for name in samples:
            if name != Ours.name:
                detail = f"{describe(name)}, against {describe(Ours.name)}"
                figure = ratios(samples[name], samples[Ours.name])
                report.add(f"{prefix}{case}: {name} / ours", figure, target, detail=detail)


def parse_arguments(arguments, description, *, tokens, tail, repeats):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("peers", nargs="*", metavar="PEER", help=", ".join(PEERS))
    parser.add_argument("--tokens", type=int, default=tokens, help="in the prompt's whole blocks")
    parser.add_argument("--tail", type=int, default=tail, help="further tokens in a prompt that ends off a boundary")
    parser.add_argument("--repeats", type=int, default=repeats)
    options = parser.parse_args(arguments)
    if set(options.peers) - set(PEERS):
        parser.error(f"choose from {', '.join(PEERS)}")
    return options


def compare(name, get_model, options, engine_options, cases, target):
    """`get_model` is called in the network namespace, since the first engine process must start there."""
    report = Report(name)
    no_namespace = why_no_network()
    kinds = []
    for kind in (PEERS[peer] for peer in options.peers or PEERS):
        reason = kind.why_missing() or (kind.needs_namespace and no_namespace)
        if reason:
            report.skip(kind.name, reason)
        else:
            kinds.append(kind)
    if not kinds:
        return
    os.environ.update(VARIABLES, HF_HUB_OFFLINE="1")
    with ExitStack() as cleanup:
        network = None if no_namespace else cleanup.enter_context(loopback_only())
        with Process(release=CPU_BUILD) as process:
            assert process.run(socket.if_nameindex) == socket.if_nameindex(), "Run this in a process of its own"
        comparison = Comparison(get_model(), options, engine_options, cases)
        cleanup.enter_context(comparison.add(Ours, network))
        for kind in kinds:
            try:
                cleanup.enter_context(comparison.add(kind, network))
            except (EngineError, AssertionError, OSError) as error:
                print(error, file=sys.stderr)
                reason = str(error).partition("--- log ---")[0].strip().rpartition("\n")[2]
                report.skip(kind.name, f"it failed, as shown above: {reason}")
        comparison.measure(report, target)


def main(arguments=()):
    options = parse_arguments(arguments, __doc__, tokens=2048, tail=32, repeats=9)
    engine_options = {"kv_cache_memory_bytes": 1 << 28}
    model = download_model()
    compare("peers", lambda: model, options, engine_options, cases=[ON_BOUNDARY, OFF_BOUNDARY], target=">= 1")


if __name__ == "__main__":
    main(sys.argv[1:])
