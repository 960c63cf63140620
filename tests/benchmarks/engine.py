"""Real vLLM with the connector, against the same engine without it."""

import itertools
import random
import re
import statistics
from contextlib import ExitStack, closing
from pathlib import Path

from tests.benchmarks.figures import Report, in_turns, ratios, scratch_pool, seconds
from tests.benchmarks.real_model import Engine, download_model
from tests.engine.answers import assert_same_answer

OPTIONS = {"kv_cache_memory_bytes": 256 << 20}


def random_tokens(length, seed):
    return random.Random(seed).choices(range(100, 49_000), k=length)


def first_token(report, plain, writer, reader):
    document = random_tokens(2048 + plain.block_size // 2, seed=0)
    cases = {"on a block boundary": (document[:2048], 2047, "<= 0.35"), "off it": (document, 2048, "<= 1.15")}
    for name, (prompt, num_hit_tokens, target) in cases.items():
        cold = plain.generate(prompt, max_tokens=4)
        writer.generate(prompt, max_tokens=1)

        def own_hit(prompt=prompt):
            answer = plain.generate(prompt, max_tokens=1)
            assert answer.num_cached_tokens >= 2048 - plain.block_size
            return answer.first_token_seconds

        def pool_hit(prompt=prompt, cold=cold, num_hit_tokens=num_hit_tokens):
            reader.reset_prefix_cache()
            before, answer = reader.counts(), reader.generate(prompt, max_tokens=4)
            assert_same_answer(cold, answer)
            assert (reader.counts() - before)["hit_tokens"] == num_hit_tokens
            return answer.first_token_seconds

        before, samples = reader.counts(), in_turns({"pool": pool_hit, "own": own_hit}, 11)
        load_share = (reader.counts() - before)["load_seconds"] / sum(samples["pool"])
        ours, own = (statistics.median(side) * 1e3 for side in samples.values())
        detail = f"{ours:.0f} ms against {own:.0f}; the engine's very first hit {samples['pool'][0] * 1e3:.0f} ms"
        detail += f"; loading took {load_share:.1%}"
        report.add(f"first token, to vLLM's own hit, {name}", ratios(*samples.values()), target, detail=detail)
        if len(prompt) == 2048:
            speedups = [cold.first_token_seconds / each for each in samples["pool"]]
            report.add(
                "speed-up over recomputing 2,048 tokens", speedups, detail=f"{cold.first_token_seconds:.1f} s cold"
            )


def never_a_hit(report, name, plain, engine, target=None):
    """Short batches in many turns, since a machine's speed drifts by more than the difference."""
    answers = {plain: [], engine: []}

    def side(which):
        seeds = itertools.count(hash(name))

        def serve():
            prompts = [random_tokens(plain.block_size + 4, next(seeds)) for _ in range(2)]
            return seconds(lambda: answers[which].extend(which.generate_batch(prompts, max_tokens=4)))

        return serve

    before = engine.counts()
    samples = in_turns({"plain": side(plain), "ours": side(engine)}, 41)
    added = engine.counts() - before
    for pair in zip(*answers.values(), strict=True):
        assert_same_answer(*pair)
    assert (added["hit_tokens"], added["saved_blocks"]) == (0, 82)
    detail = f"saving took {added['save_seconds'] / sum(samples['ours']):.2%} of the time"
    report.add(f"throughput with no hit, to no connector, {name}", ratios(*samples.values()), target, detail=detail)


def private_mebibytes(engine):
    engine.call(lambda _: __import__("ctypes").CDLL(None).malloc_trim(0))
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{engine.pid}/status").read_text())[1]) / 1024


def main():
    report = Report("engine")
    with scratch_pool() as pool, scratch_pool() as small_pool, ExitStack() as engines:

        def start(connector):
            return engines.enter_context(closing(Engine(download_model(), connector, **OPTIONS)))

        plain, writer, reader = start(None), start({"pool": pool, "capacity": "1GiB"}), start({"pool": pool})
        first_token(report, plain, writer, reader)
        never_a_hit(report, "growing pool", plain, writer, ">= 0.98")
        extra = private_mebibytes(writer) - private_mebibytes(plain)
        report.add(
            "memory of an engine outside the pool", [extra], "<= 64", unit="MiB", detail="RssAnon, less no connector's"
        )
        never_a_hit(report, "full pool", plain, start({"pool": small_pool, "capacity": "48MiB"}), ">= 0.98")


if __name__ == "__main__":
    main()
