"""`doctor` and `clear` with real tiers. tests/engine has records that real engines wrote."""

import json
from pathlib import Path

import pytest

from mooncake_conn.identity import SEED_FACT, namespace_digest
from mooncake_conn.settings import parse_tier
from tests.cli.conftest import FACTS
from tests.cli.program import fill, num_readable
from tests.tiers.hosts import chain

OURS, OTHERS = namespace_digest(FACTS), namespace_digest(FACTS | {"weights": "other"})


@pytest.fixture
def folder(tmp_path, start_host):
    """The URL of a tier with 3 blocks of the model that `join` has, and 2 of another."""
    host = start_host(url := f"file://{tmp_path}/kv?timeout=60")
    host.save(chain("a", 3), OURS)
    host.save(chain("b", 2), OTHERS)
    host.wait_for_count("written_blocks", 5)
    return url


def num_stored(url):
    return len(list(Path(parse_tier(url).path).glob("mckv1/??/*")))


def probed(cli, *arguments, status):
    findings = cli.json("doctor", *arguments, status=status)["findings"]
    return [(each["level"], each["text"]) for each in findings if each["check"] == "tiers"]


def test_doctor_probes_the_live_engines_tiers_and_the_given_ones_and_creates_none(cli, join, folder, tmp_path):
    join(tiers=[folder])
    join(tiers=[folder], pid=8)
    join(tiers=[f"{tmp_path}/ended"], pid=9).close()
    live, missing, misspelt = probed(cli, "--tier", tmp_path / "typo", "--tier", "fiel:///kv", status=1)
    assert live == ("ok", f"Tier {folder} of llama ({OURS.hex()[:8]}) answers.")
    assert missing[0] == "problem" and f"there is no folder {tmp_path}/typo" in missing[1]
    assert misspelt[1].count("cannot be used") == 1 and "the nearest valid choice is 'file'" in misspelt[1]
    assert not (tmp_path / "typo").exists()


def test_doctor_names_what_a_peer_differs_in(cli, join, make_route, start_host):
    route = make_route("peer")
    start_host(facts=FACTS | {SEED_FACT: "digest 1234"}, inside=route.near, **route.writer)
    start_host(facts=FACTS | {SEED_FACT: "digest 1234"}, inside=route.far, **route.reader).wait_for_tiers()
    join(tiers=[route.url])
    with route.far():
        ours, given = probed(cli, "--tier", route.url, status=1)
    assert ours[0] == "problem" and f"{SEED_FACT} is default here and digest 1234 there" in ours[1]
    assert given[0] == "ok"


def test_a_url_with_credentials_is_never_used_or_shown(cli, join):
    url = "s3://me:hunter2@bucket?endpoint=http://127.0.0.1:9"
    join(tiers=[url, 7])
    join(tiers="not a list", pid=8)
    for command in ("doctor", "clear"):
        assert "no credentials" in (error := cli.error(command, "--tier", url)) and "hunter2" not in error
    error = cli.error("clear", "--yes", "--tiers")
    assert error.count("is left out") == 2 and "--tier URL" in error and "hunter2" not in error


def test_clear_shows_the_tiers_and_leaves_them_unless_asked_and_confirmed(cli, pool, join, folder):
    join(tiers=[folder, "peer://127.0.0.1:9"])
    blocks, hashes = fill(pool, "a")
    assert folder in cli.error("clear", "--tiers")
    _, asked = cli.answer("clear", "--tiers", typed="n", status=2)
    assert asked.index("all models") < asked.index(folder) < asked.index("and clear 1 tier? [y/N]")
    assert (num_readable(blocks, hashes), num_stored(folder)) == (10, 5)
    cli("clear", "--yes")
    assert num_stored(folder) == 5

    out, asked = cli.answer("clear", "--tiers", typed="y")
    assert f"Cleared 5 blocks of tier {folder}." in out and "peer://127.0.0.1:9 is read-only" in asked
    assert num_stored(folder) == 0


def test_doctor_probes_a_tier_before_its_pool_exists(cli, folder, pool_dir):
    assert probed(cli, "--pool", "new", "--tier", folder, status=0) == [("ok", f"Tier {folder} answers.")]
    assert len(probed(cli, "--directory", f"{pool_dir}/new", "--tier", folder, status=0)) == 1


def test_doctor_blames_the_network_only_for_a_url_that_could_work(cli, tmp_path):
    findings = cli.json("doctor", "--tier", f"{tmp_path}?capcity=1G", "--tier", tmp_path / "typo", status=1)["findings"]
    misspelt, missing = (each for each in findings if each["check"] == "tiers")
    assert "'capacity'" in misspelt["text"] and not misspelt["fix"] and "their network" in missing["fix"]


def test_doctor_passes_a_folder_that_no_engine_has_used_yet(cli, tmp_path):
    assert [level for level, _ in probed(cli, "--tier", tmp_path, status=0)] == ["ok"]
    assert not any(tmp_path.iterdir())


def test_clearing_one_model_spares_the_others_blocks_and_tiers(cli, join, folder, tmp_path):
    join(tiers=[folder])
    join({"weights": "other"}, model="qwen", tiers=[f"{tmp_path}/of-qwen"])
    out, shown = cli.run("clear", "--yes", "--tiers", "--model", "llama")
    assert folder in shown and "of-qwen" not in shown and "Cleared 3 blocks of tier" in out
    assert num_stored(folder) == 2


def test_a_tier_is_cleared_without_a_pool_and_after_one_that_fails(cli, folder, tmp_path, pool_dir):
    assert "--yes" in cli.error("clear", "--tier", folder)
    out, errors = cli.run("clear", "--yes", "--json", "--tier", tmp_path / "typo", "--tier", folder, status=2)
    assert "typo was not cleared: there is no folder" in errors
    assert [(each["blocks"], bool(each["error"])) for each in json.loads(out)["tiers"]] == [(0, True), (5, False)]
    assert num_stored(folder) == 0 and not any(pool_dir.iterdir())
