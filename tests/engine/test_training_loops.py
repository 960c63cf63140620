"""Real engines through a training loop, against a twin with no connector that makes the same calls."""

import itertools

import pytest

from tests.engine import updates
from tests.engine.answers import assert_same_answer, random_prompt
from tests.engine.counts import assert_served
from tests.engine.segments import stored_hashes

pytestmark = pytest.mark.cpu_build
WHOLE = 127
PROMPTS = [random_prompt(128, seed) for seed in range(8)]


class Rehearsal:
    """Runs the loop on the twin, and notes each answer. The neighbour's are what the twin computes from nothing."""

    def __init__(self, twin):
        self.engine = twin
        self.answers = []
        self._salts = map(str, itertools.count())

    def serve(self, prompt, hit_tokens):
        self.answers.append(self.engine.generate(prompt))

    def serve_across_update(self, *args, **kwargs):
        self.answers.append(self.engine.call(updates.generate_across_update, *args, **kwargs))
        return self.answers[-1]

    def neighbour_serves(self, prompt, hit_tokens):
        self.answers.append(self.engine.generate(prompt, cache_salt=next(self._salts)))

    def neighbour_calls(self, function, *args):
        pass


class Performance:
    def __init__(self, engine, neighbour, answers):
        self.engine = engine
        self._neighbour = neighbour
        self._answers = iter(answers)

    def serve(self, prompt, hit_tokens):
        assert_served(self.engine, prompt, next(self._answers), hit_tokens)

    def serve_across_update(self, *args, **kwargs):
        answer = self.engine.call(updates.generate_across_update, *args, **kwargs)
        assert_same_answer(next(self._answers), answer)
        return answer

    def neighbour_serves(self, prompt, hit_tokens):
        self._neighbour.reset_prefix_cache()
        assert_served(self._neighbour, prompt, next(self._answers), hit_tokens)

    def neighbour_calls(self, function, *args):
        self._neighbour.call(function, *args)


def share_both_ways(run, first=0):
    run.serve(PROMPTS[first], 0)
    run.neighbour_serves(PROMPTS[first], WHOLE)
    run.neighbour_serves(PROMPTS[first + 1], 0)
    run.serve(PROMPTS[first + 1], WHOLE)


def train(run, files, one, two, tp):
    """The engine starts on dummy weights, and its neighbour on `files`."""
    engine = run.engine

    # A level 2 sleep, then files: it shares with an engine that started on them.
    engine.call(updates.sleep_deeply)
    engine.call(updates.reload_files, files)
    share_both_ways(run)

    # The same few tensors on top of the same files.
    engine.call(updates.load_in_workers, one, "embed")
    engine.reset_prefix_cache()
    run.neighbour_calls(updates.load_one_by_one, one, "embed")
    share_both_ways(run)

    # The engine updates and resets, as in verl. Its neighbour loads one tensor after another, as in TRL.
    engine.call(updates.sleep_deeply)
    engine.call(updates.transfer, one)
    engine.reset_prefix_cache()
    run.neighbour_calls(updates.load_one_by_one, one)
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

    # After each of these it holds the neighbour's weights in fact, but cannot know it.
    for index, doubt in enumerate([(updates.fail_halfway, one), *([(disagree_on_the_head, one, two)] * (tp - 1))]):
        engine.call(*doubt)
        engine.reset_prefix_cache()
        run.serve(PROMPTS[0], 0)
        engine.call(updates.transfer, one)
        engine.reset_prefix_cache()
        run.serve(PROMPTS[0], WHOLE)
        run.serve(PROMPTS[6 + index], 0)


def disagree_on_the_head(llm, one, two):
    updates.transfer(llm, one, two, parts=["lm_head"])


@pytest.mark.parametrize("tp", [1, 2])
def test_replicas_share_through_a_training_loop(start_engine, llama, tiny_model, pool_name, tp):
    folders = [llama.path, *(tiny_model("llama", seed=seed).path for seed in (1, 2))]
    options = {"tensor_parallel_size": tp, "load_format": "dummy", "prepare": updates.receive_from_files}
    with start_engine(llama, **options, **updates.TRANSFER) as twin:
        rehearsal = Rehearsal(twin)
        train(rehearsal, *folders, tp)

    settings = {"pool": pool_name, "capacity": "64MiB"}
    engine = start_engine(llama, settings, **options, **updates.TRANSFER)
    neighbour = start_engine(llama, settings, prepare=updates.keep_linear_weights, **updates.TRANSFER)
    train(Performance(engine, neighbour, rehearsal.answers), *folders, tp)
    reasons = ["dummy", "Reset the prefix cache", "failed halfway", "ranks did not all"][: 2 + tp]
    warnings = engine.messages("WARNING")
    assert all(reason in warning for reason, warning in zip(reasons, warnings, strict=True)), warnings
    assert [sum("has new weights" in line for line in each.messages()) for each in (engine, neighbour)] == [1, 1]
    (warning,) = neighbour.messages("WARNING")
    assert "dummy there" in warning and not engine.messages("ERROR")


@pytest.mark.parametrize("architecture", ["gemma2", "mamba2"])
def test_tied_embeddings_and_recurrent_layers_are_followed(start_engine, tiny_model, pool_name, architecture):
    model = tiny_model(architecture)
    settings = {"pool": pool_name, "capacity": "256MiB"}
    prompt = random_prompt(200)
    started = start_engine(model, settings)
    cold = started.generate(prompt)
    started.reset_prefix_cache()
    before = started.counts()
    started.generate(prompt)
    num_hit_tokens = (started.counts() - before)["hit_tokens"]
    assert num_hit_tokens
    reloaded = start_engine(model, settings, load_format="dummy")
    reloaded.call(updates.reload_files, model.path)
    assert_served(reloaded, prompt, cold, num_hit_tokens)


def test_experts_that_vllm_reloads_wrongly_leave_the_engine_out(start_engine, qwen_next, pool_dir):
    engine = start_engine(qwen_next, {"directory": pool_dir, "capacity": "64MiB"}, load_format="dummy")
    engine.call(updates.reload_files, qwen_next.path)
    engine.generate(random_prompt(700))
    assert not stored_hashes(pool_dir)
    assert "packs its experts" in engine.messages("WARNING")[-1]
