import pytest

from mooncake_conn.identity import ALGORITHM_FACT, SEED_FACT
from tests.cli.program import Program, fill


def findings(report, check):
    return [finding for finding in report["findings"] if finding["check"] == check]


def test_equal_engines_share_and_another_model_is_no_problem(cli, join):
    join(pid=1)
    join(pid=2)
    join({"weights": "other"}, model="qwen", pid=3)
    text = cli("doctor")
    assert "2 engines share" in text and "llama (pid 1 on box, pid 2 on box)" in text
    assert "different models" in text and "No problems found." in text


def test_every_differing_fact_has_both_values_and_a_fix(cli, join):
    join({"dtype": "float16", ALGORITHM_FACT: "sha256_cbor"}, pid=1)
    join(pid=2)
    join(pid=3)
    (finding,) = findings(cli.json("doctor", status=1), "sharing")
    assert finding["sides"] == ["llama (pid 1 on box)", "llama (pid 2 on box, pid 3 on box)"]
    differences = [(each["fact"], each["a"], each["b"]) for each in finding["differences"]]
    assert differences == [(ALGORITHM_FACT, "sha256_cbor", "sha256"), ("dtype", "float16", "bfloat16")]
    text = cli("doctor", status=1)
    assert "dtype is float16 in A and bfloat16 in B" in text and "use the same --dtype" in text
    assert "Not every engine shares" in cli("status")


def test_other_weights_under_one_name_are_a_problem(cli, join):
    join(pid=1)
    join({"weights": "retrained"}, pid=2)
    assert "weights is retrained in A and abc in B" in cli("doctor", status=1)


def test_equal_engines_in_two_pools_are_a_problem(cli, pool, join):
    join(pid=1)
    join(pid=2, pool="other")
    (finding,) = findings(cli.json("doctor", status=1), "sharing")
    assert [(each["fact"], each["a"], each["b"]) for each in finding["differences"]] == [("pool", "other", pool.name)]


def test_an_engine_that_stays_out_is_shown_with_its_reason(cli, join):
    join({SEED_FACT: "random"}, reproducible=False, problem="Block hashes are not reproducible.")
    report = cli.json("doctor", status=1)
    (finding,) = findings(report, "hashes")
    assert "pid 7" in finding["text"] and "not reproducible" in finding["text"]
    assert not findings(report, "engines")


def test_an_engine_that_is_off_for_another_cause_is_not_blamed_for_its_missing_facts(cli, join):
    join(pid=1)
    join({"weights": None}, pid=2, problem="The weights cannot be identified.")
    report = cli.json("doctor", status=1)
    assert [each["level"] for each in findings(report, "engines")] == ["ok", "problem"]
    assert not findings(report, "sharing")


def test_a_capacity_beyond_the_host_and_a_writable_block_are_problems(cli, pool, pool_dir):
    _, hashes = fill(pool, "llama")
    next(pool_dir.rglob(f"*.{hashes[3].hex()}")).chmod(0o666)
    pool.resize("1000TiB")
    problems = {each["check"] for each in cli.json("doctor", status=1)["findings"] if each["level"] == "problem"}
    assert {"memory", "permissions"} <= problems


def test_a_capacity_below_one_block_is_a_problem_until_it_is_raised(cli, pool, join):
    join(block_bytes=256 << 10)
    cli("resize", "100KiB")
    (finding,) = findings(cli.json("doctor", status=1), "capacity")
    assert all(part in finding["text"] for part in ("pid 7", "256 KiB", "100 KiB"))
    assert "mooncake-conn resize SIZE --directory" in finding["fix"]
    cli("resize", "1MiB")
    assert "No problems found." in cli("doctor")


def test_the_blocks_of_an_engine_that_has_ended_need_not_fit(cli, join):
    join(block_bytes=1 << 30).close()
    join(block_bytes=4096, pid=8)
    assert not findings(cli.json("doctor"), "capacity")


@pytest.mark.parametrize("block_bytes", [None, "1GiB", 1e12, [1 << 30], -1])
def test_a_block_size_that_is_no_count_is_ignored(cli, join, block_bytes):
    join(block_bytes=block_bytes)
    assert not findings(cli.json("doctor"), "capacity")


def test_the_host_is_checked_before_any_pool_exists(cli, pool_dir):
    report = cli.json("doctor")
    assert {"pool", "memory", "cgroup", "permissions", "RemoveIPC"} <= {each["check"] for each in report["findings"]}
    assert not list(pool_dir.iterdir())


def test_a_mistyped_directory_is_an_error(pool_dir):
    assert "no folder" in Program("--directory", pool_dir / "typo").error("doctor")


def test_unrelated_namespaces_of_the_python_api_get_no_advice(cli, pool):
    fill(pool, "one"), fill(pool, "another")
    (finding,) = findings(cli.json("doctor"), "sharing")
    assert finding["differences"] == []


def test_a_thousand_namespaces_fit_a_screen_and_hide_no_problem(cli, pool, join):
    pool.resize("32MiB")
    for number in range(1000):
        pool.namespace({"model": "same" if number % 2 else str(number), "number": number}).put([bytes(16)], [b"kv"])
    join(pid=1)
    join({"dtype": "float16"}, pid=2)
    text = cli("doctor", status=1)
    assert "dtype is float16 in A" in text
    assert max(len(text.splitlines()), len(cli("status").splitlines())) <= 40
