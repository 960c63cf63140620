"""Hash algorithms, seeds and settings: engines share, or their start-up says why not."""

import pytest

from mooncake_conn import block_hashes
from tests.engine.answers import random_prompt
from tests.engine.counts import assert_served
from tests.engine.process import EngineError
from tests.engine.segments import block_files, stored_hashes

B = 32
PROMPT = random_prompt(4 * B)
SEED, OTHER_SEED = "3133742401", "2718281828"
CRYPTOGRAPHIC, WEAK = ["sha256", "sha256_cbor"], ["xxhash", "xxhash_cbor"]


@pytest.fixture
def start(start_engine, llama, pool_dir):
    def start(algorithm="sha256", seed=None, *, settings=None, **options):
        settings = {"directory": pool_dir, **(settings or {})}
        variables = {"PYTHONHASHSEED": seed}
        return start_engine(llama, settings, prefix_caching_hash_algo=algorithm, env=variables, **options)

    return start


@pytest.mark.parametrize("algorithm", CRYPTOGRAPHIC)
def test_cryptographic_hashes_need_no_seed(start, pool_dir, monkeypatch, algorithm):
    cold = start(algorithm).generate(PROMPT)
    second = start(algorithm)
    assert_served(second, PROMPT, cold, len(PROMPT) - 1)
    (greeting,) = second.messages()
    assert f"{algorithm} hashes" in greeting
    assert (second.counts()["sharing"], second.counts()["unreproducible"]) == (1, 0)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    assert stored_hashes(pool_dir) == set(block_hashes(PROMPT, B, algorithm))


@pytest.mark.parametrize("algorithm", CRYPTOGRAPHIC + WEAK)
def test_equal_seeds_share_and_another_is_named_but_not_shown(start, pool_dir, monkeypatch, algorithm):
    first = start(algorithm, SEED)
    cold = first.generate(PROMPT, cache_salt="tenant")
    second = start(algorithm, SEED, settings={"on_unreproducible": "error"})
    assert_served(second, PROMPT, cold, len(PROMPT) - 1, cache_salt="tenant")
    assert not second.messages("WARNING")
    monkeypatch.setenv("PYTHONHASHSEED", SEED)
    assert stored_hashes(pool_dir) == set(block_hashes(PROMPT, B, algorithm, "tenant"))

    stranger = start(algorithm, OTHER_SEED)
    assert_served(stranger, PROMPT, cold, 0, cache_salt="tenant")
    (warning,) = stranger.messages("WARNING")
    assert "PYTHONHASHSEED is digest " in warning and "same PYTHONHASHSEED" in warning
    logs = "".join(engine.log for engine in (first, second, stranger)).encode()
    for text in (logs, *(file.read_bytes() for file in pool_dir.iterdir() if file.is_file())):
        assert SEED.encode() not in text and OTHER_SEED.encode() not in text


@pytest.mark.parametrize("algorithm", WEAK)
def test_unreproducible_hashes_warn_once_and_write_nothing(start, pool_dir, algorithm):
    first, second = start(algorithm), start(algorithm)
    at_start_up = second.messages()
    assert_served(second, PROMPT, first.generate(PROMPT), 0)
    (warning,) = second.messages("WARNING")
    assert second.messages() == at_start_up == [warning]
    for words in ("not reproducible", algorithm, "will not share", "hash-algo sha256", "same PYTHONHASHSEED"):
        assert words in warning
    assert not block_files(pool_dir)
    assert (second.counts()["sharing"], second.counts()["unreproducible"]) == (0, 1)
    assert second.run(_effective_seed) not in "".join(second.messages())


def _effective_seed():
    from vllm.v1.core.kv_cache_utils import get_none_hash_seed

    return get_none_hash_seed()


def test_on_unreproducible_error_refuses_to_start(start):
    with pytest.raises(EngineError, match=r"not reproducible: xxhash .*'on_unreproducible'.*PYTHONHASHSEED"):
        start("xxhash", settings={"on_unreproducible": "error"})


def test_a_neighbour_that_differs_is_named_with_both_values(start):
    cold = start().generate(PROMPT)
    for options, words in (
        ({"algorithm": "sha256_cbor"}, "hash algorithm is sha256_cbor here and sha256 there"),
        ({"seed": "0"}, "here and default there (give every engine the same PYTHONHASHSEED"),
        ({"block_size": 64}, "block size is 64 here and 32 there (use the same --block-size)"),
    ):
        with start(**options) as stranger:
            assert_served(stranger, PROMPT, cold, 0)
            (warning,) = stranger.messages("WARNING")
            assert words in warning


def test_the_one_start_up_line_tells_what_can_be_shared(start):
    settings = {"pool": "chat", "capacity": "64 mib", "verify": "no"}
    first = start(settings=settings)
    first.generate(PROMPT)
    second = start(settings=settings, multiprocess=True)
    second.generate(PROMPT)
    for engine, company in ((first, "0 other engines and 0 blocks"), (second, "1 other engine and 4 blocks")):
        (line,) = engine.messages("INFO")
        assert engine.messages() == [line] and line.endswith(".")
        assert f"pool 'chat' (capacity 64 MiB, sha256 hashes) with {company}" in line


def test_a_later_engine_that_asks_for_another_capacity_is_told_once(start):
    cold = start(settings={"capacity": "8MiB"}).generate(PROMPT)
    later = start(settings={"capacity": "16MiB"})
    assert_served(later, PROMPT, cold, len(PROMPT) - 1)
    (warning,) = later.messages("WARNING")
    assert "capacity of 8 MiB" in warning and "mooncake-conn resize 16MiB" in warning


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"capcity": "1GiB"}, r"Unknown .* 'capcity' \(given '1GiB'\): the nearest valid choice is 'capacity'"),
        ({"on_unreproducible": "eror"}, r"'on_unreproducible' \(given 'eror'\): the nearest valid choice is 'error'"),
        ({"capacity": 8}, r"'capacity' \(given 8\).*did you mean 8GiB"),
    ],
)
def test_a_wrong_setting_stops_start_up(start, pool_dir, settings, message):
    with pytest.raises(EngineError, match=message):
        start(settings=settings)
    assert not list(pool_dir.iterdir())


def test_an_engine_that_does_not_select_us_hears_nothing_of_us(start_engine, llama):
    engine = start_engine(llama)
    engine.generate(PROMPT)
    assert not engine.messages() and not engine.counts()
    modules = engine.run(lambda: [name for name in __import__("sys").modules if name.startswith("mooncake_conn")])
    assert "mooncake_conn_plugins.vllm" in modules and "mooncake_conn" not in modules
