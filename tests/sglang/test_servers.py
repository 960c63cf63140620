"""Whole SGLang engines, on our package as a wheel installs it. A start is dear, so each test tells a long story."""

import json
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from tests.conftest import require
from tests.engine.answers import logprob_gap, random_prompt
from tests.engine.counts import assert_served, wait_until
from tests.engine.segments import block_files, damage
from tests.sglang import server
from tests.sglang.server import FORKING, Program, Server, as_answer, generation, with_settings

pytestmark = pytest.mark.sglang

PROMPT = random_prompt(100)
HIT = 96  # The whole pages before the last token.

SCRIPT = """
import json, signal, sys
import sglang

if __name__ == "__main__":
    options, request = json.loads(sys.argv[1])
    engine = sglang.Engine(**options)
    print("reply:", json.dumps(engine.generate(**request)))
    signal.pause()
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    require(not server.why_missing(), server.why_missing())
    return server.install_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def started(pool_dir):
    """Ends a program after the test, and shows its log if that failed."""
    with ExitStack() as programs:

        def keep(program):
            programs.enter_context(closing(program))
            programs.callback(lambda: print(program.log))
            return program

        yield keep


def command(pool_dir, *words):
    line = [sys.executable, "-m", "mooncake_conn", *words, "--directory", pool_dir]
    return subprocess.run(line, text=True, stdout=subprocess.PIPE, check=False)


def assert_cached(engine, prompt, cold, num_tokens, **expected):
    """Both our count and SGLang's must be right. SGLang's own cache is emptied first."""
    engine.flush()
    assert assert_served(engine, prompt, cold, num_tokens, **expected).num_cached_tokens == num_tokens
    engine.flush()


def ask_in_a_script(started, wheel, model, options, folder):
    """Returns the program, and what `sglang.Engine` answered in it."""
    script = folder / "script.py"
    script.write_text(SCRIPT)
    options = server.CPU_OPTIONS | options | {"model_path": str(model), "log_level": "info", "sleep_on_idle": True}
    program = started(Program(["python", script, json.dumps([options, generation(PROMPT)])], [wheel]))
    while "reply:" not in program.log:
        with pytest.raises(subprocess.TimeoutExpired):
            program.process.wait(0.2)
    return program, as_answer(json.loads(program.log.partition("reply:")[2].splitlines()[0]))


def test_servers_share_what_is_right_and_nothing_else(wheel, started, start_engine, tiny_model, pool_dir, tmp_path):
    llama, other_llama = tiny_model("llama"), tiny_model("llama", seed=1)
    tier = tmp_path / "tier"
    options = with_settings(directory=str(pool_dir), capacity="64MiB", tiers=[f"file://{tier}?timeout=60"])

    # A killed server leaves its KV to the next one.
    first = started(Server(llama.path, [wheel], **options)).wait()
    cold = first.generate(PROMPT)
    assert cold.num_cached_tokens == 0
    first.flush()
    unsalted_files = block_files(pool_dir)
    assert len(unsalted_files) == HIT // 16
    assert_cached(first, PROMPT, cold, 0, cache_salt="ours")
    wait_until(lambda: first.counts()["tier_written_blocks"] == 2 * HIT // 16, "the tier to get the blocks")
    first.kill()
    second = started(Server(llama.path, [wheel], FORKING, **options)).wait()
    assert second.messages("0 other engines and 12 blocks already there")
    assert_cached(second, PROMPT, cold, HIT)

    # Salts never cross.
    assert_cached(second, PROMPT, cold, HIT, cache_salt="ours")
    assert_cached(second, PROMPT, cold, 0, cache_salt="theirs")
    assert_cached(second, PROMPT, cold, 0, extra_key="ours")

    # A damaged block is computed, and saved again.
    damage(unsalted_files[0])
    assert_cached(second, PROMPT, cold, 0, failed_loads=1)
    assert_cached(second, PROMPT, cold, HIT)

    # After `clear`, the tier fills the pool again.
    assert command(pool_dir, "clear", "--yes").returncode == 0
    assert not block_files(pool_dir)
    assert_cached(second, PROMPT, cold, HIT)

    # vLLM uses the same pool for the same model. Neither takes the other's blocks, or finds fault with it.
    vllm = start_engine(llama, {"directory": str(pool_dir)})
    assert_served(vllm, PROMPT, cold, 0)
    vllm.reset_prefix_cache()
    assert_served(vllm, PROMPT, cold, HIT)
    assert_cached(second, PROMPT, cold, HIT)
    assert not vllm.messages("WARNING")
    status = command(pool_dir, "status", "--json")
    assert len(json.loads(status.stdout)["pools"][0]["engines"]) == 2
    assert command(pool_dir, "check").returncode == 0
    doctor = command(pool_dir, "doctor")
    assert doctor.returncode == 0, doctor.stdout
    vllm.close()

    # Other weights under the same name get nothing, here in `sglang.Engine`. Its log says why.
    script, other_cold = ask_in_a_script(
        started, wheel, other_llama.path, options | {"served_model_name": str(llama.path)}, tmp_path
    )
    assert other_cold.num_cached_tokens == 0
    assert other_cold.tokens != cold.tokens or logprob_gap(other_cold, cold) > 0.1
    assert script.messages("Sharing KV") and script.messages("serve the same checkpoint")
    script.kill()

    # After an update from files, the server shares under a new identity.
    second.call("update_weights_from_disk", {"model_path": str(other_llama.path)})
    assert_cached(second, PROMPT, other_cold, 0)
    assert_cached(second, PROMPT, other_cold, HIT)

    # An update that leaves old KV in SGLang's own cache ends the sharing.
    second.call("update_weights_from_disk", {"model_path": str(llama.path), "flush_cache": False})
    assert_cached(second, PROMPT, cold, 0)
    assert_cached(second, PROMPT, cold, 0)
    assert second.counts()["sharing"] == 0
    assert len(second.messages("serves without the cache")) == 1
    assert "did not flush" in " ".join(command(pool_dir, "doctor").stdout.split())


def test_the_plugin_on_sglangs_cache_classes(wheel):
    line = [server.ENVIRONMENT / "bin/python", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    variables = server.variables(wheel) | {"PYTEST_ADDOPTS": ""}
    subprocess.run([*line, "tests/sglang/on_the_rig.py"], cwd=server.ROOT, env=variables, check=True)


def test_two_ranks_share_a_model_with_sliding_windows(wheel, started, tiny_model, pool_dir):
    gemma = tiny_model("gemma2", hidden_act="gelu_pytorch_tanh")  # SGLang reads this older name.
    options = with_settings(directory=str(pool_dir))
    engine = started(Server(gemma.path, [wheel], FORKING, tp_size=2, **options)).wait()
    prompt = random_prompt(200)
    longer = random_prompt(300)
    cold_longer = engine.generate(longer, max_tokens=2, cache_salt="apart")
    cold = engine.generate(prompt, max_tokens=2)
    assert_cached(engine, prompt, cold, 192, max_tokens=2)
    assert_cached(engine, longer, cold_longer, 192, max_tokens=2)

    # Here the pool's hit continues SGLang's own.
    engine.generate(prompt, max_tokens=2)
    assert assert_served(engine, longer, cold_longer, 288 - 192, max_tokens=2).num_cached_tokens == 288
    assert len(engine.messages()) == 1
