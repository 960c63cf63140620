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
    assert text.splitlines()[-1].split()[1:] == ["llama", "sha256", "16", "64"]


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


def test_hashes_have_the_engines_block_size_unless_one_is_given(cli, join):
    join(hash_block_size=128)
    text = cli("hash", *range(300))
    assert "2 blocks of 128" in text and block_hashes(range(300), 128)[1].hex() in text and "--block-size" not in text
    text = cli("hash", "--block-size", 16, *range(300))
    assert "18 blocks of 16" in text and "add --block-size 128" in text
    join({"weights": "other"}, hash_block_size=32)
    assert "add --block-size 32 or 128" in cli("hash", *range(300))
