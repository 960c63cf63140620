"""Real engines through a training loop, against a twin with no connector that makes the same calls."""

import itertools

import pytest

from tests.engine import updates
from tests.engine.answers import assert_same_answer, logprob_gap, random_prompt
from tests.engine.counts import assert_served
from tests.engine.models import ARCHITECTURES, make_eagle
from tests.engine.segments import stored_hashes

WHOLE = 127
BRIEFLY = {"max_tokens": 3}
PROMPTS = [random_prompt(128, seed) for seed in range(8)]


class Rehearsal:
    """Runs the loop on the twin, and notes each answer. The neighbour's are what the twin computes from nothing."""

    def __init__(self, twin):
        self.engine = twin
        self.answers = []
        self._salts = map(str, itertools.count())

    def serve(self, prompt, hit_tokens):
        self.answers.append(self.engine.generate(prompt, **BRIEFLY))

    def serve_across_update(self, *args, **kwargs):
        self.answers.append(self.engine.call(updates.generate_across_update, *args, **kwargs))
        return self.answers[-1]

    def neighbour_serves(self, prompt, hit_tokens):
        self.answers.append(self.engine.generate(prompt, cache_salt=next(self._salts), **BRIEFLY))

    def neighbour_calls(self, function, *args):
        pass


class Performance:
    def __init__(self, engine, neighbour, answers):
        self.engine = engine
        self._neighbour = neighbour
        self._answers = iter(answers)

    def serve(self, prompt, hit_tokens):
        assert_served(self.engine, prompt, next(self._answers), hit_tokens, **BRIEFLY)

    def serve_across_update(self, *args, **kwargs):
        answer = self.engine.call(updates.generate_across_update, *args, **kwargs)
        assert_same_answer(next(self._answers), answer)
        return answer

    def neighbour_serves(self, prompt, hit_tokens):
        self._neighbour.reset_prefix_cache()
        assert_served(self._neighbour, prompt, next(self._answers), hit_tokens, **BRIEFLY)

    def neighbour_calls(self, function, *args):
        self._neighbour.call(function, *args)


def share_both_ways(run, first=0):
    run.serve(PROMPTS[first], 0)
    run.neighbour_serves(PROMPTS[first], WHOLE)
    run.neighbour_serves(PROMPTS[first + 1], 0)
    run.serve(PROMPTS[first + 1], WHOLE)


def train(run, files, one, two):
    """The engine starts on dummy weights, and its neighbour on `files`."""
    engine = run.engine

    # A level 2 sleep, then files: it shares with an engine that started on them.
    engine.call(updates.sleep_deeply)
    engine.call(updates.reload_files, files)
    share_both_ways(run)

    # The same few tensors on top of the same files.
    engine.call(updates.load_in_workers, one, "embed")
    engine.reset_prefix_cache()
    run.neighbour_calls(updates.load_as_trl_does, one, "embed")
    share_both_ways(run)

    # The engine updates and resets, as in verl. Its neighbour loads one tensor after another, as in TRL.
    engine.call(updates.sleep_deeply)
    engine.call(updates.transfer, one)
    engine.reset_prefix_cache()
    run.neighbour_calls(updates.load_as_trl_does, one)
    share_both_ways(run)

    # The reset comes first, as in OpenRLHF.
    engine.reset_prefix_cache()
    engine.call(updates.transfer, two)
    run.neighbour_calls(updates.transfer, two)
    share_both_ways(run)

    # With no reset vLLM builds on its old KV, which must neither spread nor be joined with the pool's.
    engine.call(updates.transfer, one)
    run.neighbour_calls(updates.transfer, one)
    run.neighbour_serves(PROMPTS[0] + PROMPTS[2], 128)
    run.serve(PROMPTS[0] + PROMPTS[2] + PROMPTS[3], 0)
    run.neighbour_serves(PROMPTS[0] + PROMPTS[2] + PROMPTS[3], 256)
    share_both_ways(run, first=2)

    # A pause with `keep`. The request goes on from its old KV, or computes it again.
    for prompt, folder, clears_cache in ((PROMPTS[4], two, False), (PROMPTS[5], one, True)):
        engine.reset_prefix_cache()
        answer = run.serve_across_update(prompt, folder, clears_cache=clears_cache)
        run.neighbour_calls(updates.transfer, folder)
        run.neighbour_serves(prompt + answer.tokens, 160 if clears_cache else 0)


@pytest.mark.parametrize("tp", [1, 2])
def test_replicas_share_through_a_training_loop(start_engine, llama, tiny_model, pool_name, tp):
    folders = [llama.path, *(tiny_model("llama", seed=seed).path for seed in (1, 2))]
    options = {"tensor_parallel_size": tp, "prepare": updates.receive_from_files, **updates.TRANSFER}
    with start_engine(llama, load_format="dummy", **options) as twin:
        rehearsal = Rehearsal(twin)
        train(rehearsal, *folders)

    settings = {"pool": pool_name, "capacity": "64MiB"}
    engine = start_engine(llama, settings, load_format="dummy", **options)
    neighbour = start_engine(llama, settings, **options)
    train(Performance(engine, neighbour, rehearsal.answers), *folders)
    warnings = engine.messages("WARNING")
    assert all(reason in warning for reason, warning in zip(["dummy", "Reset the"], warnings, strict=True)), warnings
    assert [sum("has new weights" in line for line in each.messages()) for each in (engine, neighbour)] == [1, 1]
    (warning,) = neighbour.messages("WARNING")
    assert "dummy there" in warning and not engine.messages("ERROR")


@pytest.mark.parametrize("kind", ["gemma2", "mamba2", "mixtral", "qwen3_next", "eagle", "fp8"])
def test_replicas_of_each_kind_share_after_an_update(start_engine, tiny_model, pool_name, tmp_path, kind):
    architecture = kind if kind in ARCHITECTURES else "llama"
    options = {"quantization": "fp8_per_channel", "dtype": "bfloat16"} if kind == "fp8" else {}
    if kind == "eagle":
        options["speculative_config"] = make_eagle(tmp_path)
    old, new = (tiny_model(architecture, seed=seed) for seed in (0, 1))
    settings = {"pool": pool_name, "capacity": "256MiB"}
    twin, first, second, unchanged = (start_engine(old, each, **options) for each in (None, *[settings] * 3))
    prompt = random_prompt(first.block_size + 9)
    before = unchanged.generate(prompt, max_tokens=2)
    assert_served(first, prompt, before, first.block_size, max_tokens=2)
    for engine in (twin, first, second):
        engine.call(updates.reload_files, new.path)
        engine.reset_prefix_cache()
    after = twin.generate(prompt, max_tokens=2)
    assert logprob_gap(before, after) > before.tolerance or before.tokens != after.tokens
    assert_served(first, prompt, after, 0, max_tokens=2)
    assert_served(second, prompt, after, first.block_size, max_tokens=2)
    unchanged.reset_prefix_cache()
    assert_served(unchanged, prompt, before, first.block_size, max_tokens=2)


@pytest.mark.cpu_build
def test_weights_that_the_cpu_backend_hides_share_until_they_change(start_engine, gemma, tiny_model, pool_dir):
    engine = start_engine(gemma, {"directory": pool_dir, "capacity": "64MiB"})
    prompt = random_prompt(70)
    cold = engine.generate(prompt)
    engine.reset_prefix_cache()
    assert_served(engine, prompt, cold, 64)
    stored = stored_hashes(pool_dir)
    engine.call(updates.reload_files, tiny_model("gemma2", seed=1).path)
    engine.reset_prefix_cache()
    assert [engine.generate(each).num_cached_tokens for each in (prompt, prompt[::-1])] == [0, 0]
    assert stored_hashes(pool_dir) == stored
    assert "packed some of them" in engine.messages("WARNING")[-1]
