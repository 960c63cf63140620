"""Multi-turn chats on replicas behind a round-robin balancer: one pool, against private ones of that total size."""

import itertools
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np

from tests.benchmarks.engine import random_tokens
from tests.benchmarks.figures import Report, in_turns, ratios, scratch_pool
from tests.benchmarks.real_model import Server, download_model
from tests.engine.answers import assert_same_answer

NUM_REPLICAS, NUM_CLIENTS = 3, 2
NUM_CHATS, NUM_TURNS = 8, 6
SYSTEM_TOKENS, QUESTION_TOKENS, REPLY_TOKENS = 96, 80, 8
TOTAL_MIB = 300
OPTIONS = {"block_size": 32, "max_model_len": 1024, "kv_cache_memory_bytes": 64 << 20}
REPEATS = 3


class Fleet:
    def __init__(self, servers):
        self._servers, self._rounds = servers, itertools.count()
        self.answers = {}

    def serve_chats(self):
        """Every chat takes its first turn, then every chat its second, and so on."""
        seed, balancer, lock = next(self._rounds), itertools.cycle(self._servers), threading.Lock()
        histories = [random_tokens(SYSTEM_TOKENS, f"system {seed}") for _ in range(NUM_CHATS)]
        served = []

        def take_turn(chat, turn):
            with lock:
                server = next(balancer)
            histories[chat] += random_tokens(QUESTION_TOKENS, f"{seed} {chat} {turn}")
            self.answers[seed, chat, turn] = answer = server.generate(histories[chat], max_tokens=REPLY_TOKENS)
            served.append((len(histories[chat]), answer.num_cached_tokens, answer.first_token_seconds))
            histories[chat] += answer.tokens

        start = time.perf_counter()
        with ThreadPoolExecutor(NUM_CLIENTS) as clients:
            for turn in range(NUM_TURNS):
                list(clients.map(take_turn, range(NUM_CHATS), itertools.repeat(turn)))
        asked, cached, waits = np.array(served).T
        return {
            "hit rate": cached.sum() / asked.sum(),
            "median first token": np.median(waits),
            "p99 first token": np.percentile(waits, 99),
            "requests per second": len(served) / (time.perf_counter() - start),
        }


def main():
    report = Report("chat")
    with ExitStack() as stack:
        shared, *private = (stack.enter_context(scratch_pool()) for _ in range(NUM_REPLICAS + 1))

        def fleet(pools, mebibytes):
            settings = [{"pool": pool, "capacity": f"{mebibytes}MiB"} for pool in pools]
            return Fleet([stack.enter_context(closing(Server(download_model(), each, **OPTIONS))) for each in settings])

        ours, theirs = fleet([shared] * NUM_REPLICAS, TOTAL_MIB), fleet(private, TOTAL_MIB // NUM_REPLICAS)
        samples = in_turns({"shared": ours.serve_chats, "private": theirs.serve_chats}, REPEATS)
    for turn, answer in ours.answers.items():
        assert_same_answer(theirs.answers[turn], answer)
    for name in samples["shared"][0]:
        sides = [[float(each[name]) for each in side] for side in samples.values()]
        detail = "{:.3g} against {:.3g}".format(*map(statistics.median, sides))
        report.add(f"{name}, shared to private", ratios(*sides), detail=detail)


if __name__ == "__main__":
    main()
