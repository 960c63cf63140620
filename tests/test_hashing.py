"""The vectors were computed by vLLM's own request hasher."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from mooncake_conn import UnreproducibleHashWarning, block_hashes
from mooncake_conn.hashing import ALGORITHMS, PUBLIC_SEED, Seed, explain_unreproducible, resolve_seed
from tests.pool.support import in_child

VECTORS = [json.loads(line) for line in (Path(__file__).parent / "data/block_hashes.jsonl").read_text().splitlines()]
TOKENS = list(range(40))

pytestmark = pytest.mark.filterwarnings("error::mooncake_conn.UnreproducibleHashWarning")


@pytest.fixture(autouse=True)
def no_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: f"{vector['algorithm']}-{vector['pythonhashseed']}")
def test_hashes_equal_vllms(vector, monkeypatch):
    if vector["pythonhashseed"] is not None:
        monkeypatch.setenv("PYTHONHASHSEED", vector["pythonhashseed"])
    algorithm, lora = vector["algorithm"], vector["lora"] and (vector["lora"]["name"], vector["lora"]["path"])
    hashes = block_hashes(vector["tokens"], vector["block_size"], algorithm, vector["cache_salt"], lora)
    assert [block_hash.hex() for block_hash in hashes] == vector["block_hashes"]
    assert ALGORITHMS[algorithm](resolve_seed(algorithm).text).hex() == vector["none_hash"]


def test_the_vectors_cover_every_algorithm():
    assert {vector["algorithm"] for vector in VECTORS} == set(ALGORITHMS)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "unknown"])
@pytest.mark.parametrize("text", ["0", "42", "random", ""])
def test_a_set_variable_is_the_seed_as_text(algorithm, text, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", text)
    assert resolve_seed(algorithm) == Seed(text, is_reproducible=True)


@pytest.mark.parametrize("algorithm", ["sha256", "sha256_cbor"])
def test_sha256_needs_no_secret(algorithm):
    assert resolve_seed(algorithm) == Seed(PUBLIC_SEED, is_reproducible=True)


@pytest.mark.parametrize("algorithm", ["xxhash", "xxhash_cbor", "blake9", "SHA256"])
def test_any_other_algorithm_is_seeded_at_random_once_per_process(algorithm):
    seed = resolve_seed(algorithm)
    assert not seed.is_reproducible
    assert len(bytes.fromhex(seed.text)) == 32
    assert resolve_seed(algorithm) == seed != in_child(resolve_seed, algorithm)
    assert algorithm in explain_unreproducible(algorithm)


def test_the_variable_is_read_at_each_call_and_zero_is_not_unset(monkeypatch):
    unset = block_hashes(TOKENS)
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    assert not set(unset) & set(block_hashes(TOKENS))


def test_unreproducible_hashes_warn_in_a_category_of_their_own_with_both_fixes():
    with pytest.warns(UnreproducibleHashWarning, match="xxhash .* sha256.* PYTHONHASHSEED") as caught:
        hashes = block_hashes(TOKENS, algorithm="xxhash")
    assert caught[0].filename == __file__
    assert resolve_seed("xxhash").text not in str(caught[0].message)
    with warnings.catch_warnings(action="ignore", category=UnreproducibleHashWarning):
        assert block_hashes(TOKENS, algorithm="xxhash") == hashes


def test_a_seed_is_never_shown():
    seed = Seed("123456789")
    assert seed.text not in f"{seed} {seed!r} {seed.digest}"
    assert seed.digest != Seed("12345678").digest


@pytest.mark.parametrize("tokens", [tuple(TOKENS), range(40), np.arange(40, dtype=np.int32), list(np.arange(40))])
def test_the_type_of_the_tokens_does_not_change_the_hashes(tokens):
    assert block_hashes(tokens) == block_hashes(TOKENS)


@pytest.mark.parametrize(("num_tokens", "num_blocks"), [(0, 0), (15, 0), (16, 1), (17, 1), (32, 2)])
def test_only_full_blocks_are_hashed(num_tokens, num_blocks):
    assert block_hashes(TOKENS[:num_tokens]) == block_hashes(TOKENS)[:num_blocks]


def test_salts_and_adapters_never_cross():
    options = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"lora": ("a", "/a")}, {"lora": ("a", "/b")}]
    assert len({block_hash for each in options for block_hash in block_hashes(TOKENS, **each)}) == 2 * len(options)
    assert block_hashes(TOKENS, lora=["a", Path("/a")]) == block_hashes(TOKENS, lora=("a", "/a"))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"token_ids": "some text"}, TypeError, "tokenizer"),
        ({"token_ids": b"some bytes"}, TypeError, "tokenizer"),
        ({"token_ids": np.zeros((1, 32), int)}, TypeError, "flat"),
        ({"token_ids": [1.0]}, TypeError, "integers"),
        ({"block_size": 0}, ValueError, "block_size"),
        ({"block_size": "16"}, ValueError, "block_size"),
        ({"algorithm": "md5"}, ValueError, "sha256_cbor"),
        ({"cache_salt": b"salt"}, TypeError, "cache_salt"),
        ({"lora": "sql"}, TypeError, "name and path"),
    ],
)
def test_bad_input_is_named(arguments, error, words):
    with pytest.raises(error, match=words):
        block_hashes(**{"token_ids": TOKENS, **arguments})


def test_the_core_imports_neither_torch_nor_vllm():
    program = """
import importlib, pkgutil, sys

class Refuse:
    def find_spec(name, *_):
        if name.split(".")[0] in ("torch", "vllm"):
            sys.exit(f"{name} was imported")

sys.meta_path.insert(0, Refuse)
import mooncake_conn
for module in pkgutil.walk_packages(mooncake_conn.__path__, "mooncake_conn."):
    if not module.name.endswith("__main__"):
        try:
            print(importlib.import_module(module.name).__name__)
        except ModuleNotFoundError:
            pass  # It needs an optional package.
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "mooncake_conn.pool.admin.audit" in result.stdout.split()
