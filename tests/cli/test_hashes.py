import pytest

from mooncake_conn import block_hashes
from mooncake_conn.identity import ALGORITHM_FACT, SEED_FACT
from tests.cli.program import fill


def test_hashes_follow_the_options_and_need_no_pool(cli, pool_dir):
    options = ["--algorithm", "SHA256-cbor", "--block-size", 4, "--salt", "tenant", "--lora", "sql", "/adapters/sql"]
    (prompt,) = cli.json("hash", *options, text=str(list(range(9))))["prompts"]
    expected = block_hashes(range(9), 4, "sha256_cbor", "tenant", ("sql", "/adapters/sql"))
    assert prompt == {"tokens": 9, "hashes": [each.hex() for each in expected], "cached": []}
    assert not list(pool_dir.iterdir())


def test_unreproducible_hashes_get_a_warning_until_there_is_a_seed(cli):
    out, errors = cli.run("hash", "--algorithm", "xxhash", "--json", *range(16))
    assert '"reproducible": false' in out and "not reproducible" in errors and "PYTHONHASHSEED" in errors
    assert cli.json("hash", "--algorithm", "xxhash", *range(16), env={"PYTHONHASHSEED": "0"})["reproducible"]


def test_the_cached_prefix_ends_where_the_prompt_departs(cli, pool):
    _, hashes = fill(pool, "llama")
    text = cli("hash", *range(70), *range(90))
    assert hashes[3].hex() in text and hashes[4].hex() not in text
    assert text.splitlines()[4].split()[1:] == ["llama", "sha256", "16", "64"]


def test_each_model_is_looked_up_with_its_own_hashing_and_groups(cli, pool, join):
    hashes = block_hashes(range(64), 8, "sha256_cbor")
    parts = {"full, rank 0": hashes, "full, rank 1": hashes[:7], "state": [hashes[3], hashes[7]]}
    namespaces = {}
    for name, stored in parts.items():
        blocks = pool.namespace(name)
        blocks.put(stored, [b"kv"] * len(stored))
        namespaces[name] = bytes.fromhex(blocks.digest)
    groups = [
        {"stride": 1, "window": None, "namespaces": [namespaces["full, rank 0"], namespaces["full, rank 1"]]},
        {"stride": 2, "window": 1, "namespaces": [namespaces["state"]]},
    ]
    join({ALGORITHM_FACT: "sha256_cbor"}, model="hybrid", hash_block_size=8, groups=groups)
    join({SEED_FACT: "digest 1234"}, model="seeded")

    cached = {each["name"]: each for each in cli.json("hash", *range(64))["prompts"][0]["cached"]}
    assert cached["hybrid"]["tokens"] == 32  # Rank 1 lacks the last block, and no state lies between.
    assert cached["seeded"]["tokens"] is None and "PYTHONHASHSEED" in cached["seeded"]["note"]
    assert "unknown for an adapter" in cli("hash", 1, "--lora", "sql", "/adapters/sql")


def test_a_missing_file_is_named(cli, tmp_path):
    assert f"{tmp_path}/none.json: No such file" in cli.error("hash", tmp_path / "none.json")


def test_the_hashes_do_not_depend_on_what_is_running(cli, join):
    join(hash_block_size=128)
    report = cli.json("hash", *range(300))
    (prompt,) = report["prompts"]
    assert (report["block_size"], prompt["cached"][0]["block_size"]) == (16, 128)
    assert prompt["hashes"] == [each.hex() for each in block_hashes(range(300), 16)]


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [("sha256", "--block-size 128"), ("sha256_cbor", "--block-size 128 --algorithm sha256_cbor")],
)
def test_a_model_that_hashes_otherwise_is_named_once_with_its_flags(cli, join, algorithm, flags):
    join({ALGORITHM_FACT: algorithm}, hash_block_size=128)
    prompts = str([list(range(300))] * 2)
    text = cli("hash", text=prompts)
    assert text.count("does not use the hashes below") == 1 and f"give {flags}.\n" in text
    text = cli("hash", *flags.split(), text=prompts)
    assert block_hashes(range(300), 128, algorithm)[1].hex() in text and "does not use" not in text


def test_a_long_prompt_whose_model_has_another_block_size_gets_the_answer_first_in_a_screenful(cli, join):
    join(hash_block_size=128)
    text = cli("hash", *range(1100))
    assert len(text.splitlines()) <= 24
    assert text.index("--block-size 128") < text.index(block_hashes(range(16))[0].hex())
