"""A pool that is damaged, deleted or too small costs recomputation, and nothing else."""

import os
import subprocess
from pathlib import Path

import pytest

from mooncake_conn import Pool, block_hashes
from tests.conftest import delete_pool, require
from tests.engine.answers import assert_same_answer, random_prompt
from tests.engine.counts import assert_served
from tests.engine.segments import block_files, damage, stored_hashes

B = 32
PROMPT = random_prompt(4 * B)
WHOLE = len(PROMPT) - 1


@pytest.fixture(autouse=True)
def no_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


def test_a_damaged_block_costs_one_recomputation(start_engine, llama, pool_dir):
    first, second = (start_engine(llama, {"directory": pool_dir}) for _ in range(2))
    cold = first.generate(PROMPT)

    def swap_with_the_last(file):
        file.write_bytes(block_files(pool_dir, block_hashes(PROMPT, B)[-1])[0].read_bytes())

    for spoil, places in (
        (damage, [2]),
        (damage, [0]),
        (damage, [1, 3]),
        (lambda file: os.truncate(file, 4096), [3]),
        (swap_with_the_last, [1]),
        (os.unlink, [2]),
    ):
        for place in places:
            (file,) = block_files(pool_dir, block_hashes(PROMPT, B)[place])
            spoil(file)
        for engine in (first, second):
            engine.reset_prefix_cache()
        assert_served(second, PROMPT, cold, places[0] * B, failed_loads=1)
        assert_served(first, PROMPT, cold, WHOLE)
    (warning,) = second.messages("WARNING")
    assert "damaged" in warning


def test_a_failed_load_harms_no_sibling_in_its_batch(start_engine, llama, pool_dir):
    prompts = [PROMPT + random_prompt(B + 1, seed) for seed in range(1, 5)]
    first, second = (start_engine(llama, {"directory": pool_dir}) for _ in range(2))
    colds = first.generate_batch(prompts)
    damage(*block_files(pool_dir, block_hashes(PROMPT, B)[1]))
    for cold, answer in zip(colds, second.generate_batch(prompts), strict=True):
        assert_same_answer(cold, answer)
    assert second.counts()["failed_loads"] > 0
    for cold, prompt in zip(colds, prompts, strict=True):
        first.reset_prefix_cache()
        assert_served(first, prompt, cold, 5 * B)


def test_two_live_engines_recover_into_one_pool_after_its_deletion(start_engine, llama, pool_dir):
    folder = pool_dir / "kv"
    first, second = (start_engine(llama, {"directory": folder}) for _ in range(2))
    cold = first.generate(PROMPT)
    assert_served(second, PROMPT, cold, WHOLE)
    for writer, reader, removes_folder in ((second, first, False), (first, second, True)):
        delete_pool(f"user-{os.geteuid()}", folder)
        if removes_folder:
            folder.rmdir()
        for engine, hit in ((writer, 0), (reader, WHOLE)):
            engine.reset_prefix_cache()
            assert_served(engine, PROMPT, cold, hit)
    for engine in (first, second):
        (warning,) = engine.messages("WARNING")
        assert "RemoveIPC" in warning


def test_a_prompt_too_long_for_the_pool_keeps_its_head(start_engine, llama, pool_dir):
    prompt = random_prompt(24 * B)
    first = start_engine(llama, {"directory": pool_dir, "capacity": "512KiB"}, max_num_batched_tokens=4 * B)
    cold = first.generate(prompt)
    num_kept = len(block_files(pool_dir))
    assert 8 <= num_kept < 16 and stored_hashes(pool_dir) == set(block_hashes(prompt, B)[:num_kept])
    assert (first.counts()["saved_blocks"], first.counts()["skipped_saves full"]) == (num_kept, 24 - num_kept)
    for _ in range(2):
        first.reset_prefix_cache()
        assert_served(first, prompt, cold, num_kept * B)
    with Pool(directory=pool_dir) as pool:
        assert first.counts()["pool_used_bytes"] == pool.used_bytes <= 512 << 10


@pytest.fixture
def small_tmpfs(tmp_path):
    """2 MiB, mounted in a namespace of its own and reached through the process that holds it."""
    script = 'mount -t tmpfs -o size=2m,mode=700 tmpfs "$0" && echo mounted && read -r _'
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        require(holder.stdout.readline(), "this user cannot mount a tmpfs in a namespace")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def test_a_small_tmpfs_that_someone_else_fills_kills_nobody(small_tmpfs, start_engine, llama, reference):
    first, second = (start_engine(llama, {"directory": small_tmpfs, "capacity": "1GiB"}) for _ in range(2))
    long_prompt = random_prompt(72 * B, seed=1)
    cold, long_cold = reference.generate_batch([PROMPT, long_prompt])
    assert_served(first, PROMPT, cold, 0)

    filler = small_tmpfs / "filler"
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(2 << 20))
    assert_served(second, PROMPT, cold, WHOLE)
    assert_served(first, long_prompt, long_cold, 0)
    assert first.counts()["skipped_saves full"] >= 68
    (warning,) = (each for each in first.messages("WARNING") if "--shm-size" in each)
    assert str(small_tmpfs) in warning

    filler.unlink()
    second.generate(long_prompt)
    num_kept = len(stored_hashes(small_tmpfs) & set(block_hashes(long_prompt, B)))
    assert 16 < num_kept < 72
    first.reset_prefix_cache()
    assert_served(first, long_prompt, long_cold, num_kept * B)
