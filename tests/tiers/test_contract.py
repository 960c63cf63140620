"""What every tier must do, the example included. To try a tier of your own, teach `make_route` its URL."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from mooncake_conn.errors import SettingError
from mooncake_conn.identity import namespace_digest
from mooncake_conn.settings import Settings, parse_tier
from mooncake_conn.tiers import Context, admin
from mooncake_conn.tiers.base import make_tier
from mooncake_conn.tiers.blocks import Name
from tests.tiers.fixtures import KINDS
from tests.tiers.hosts import FACTS, NAMESPACE, chain, content, wait_until

EVERY_KIND = [*KINDS, "sqlite"]
WRITABLE_KINDS = [kind for kind in EVERY_KIND if kind != "peer"]


def _run(url, check, *args):
    tier = make_tier(parse_tier(url), Context(facts=FACTS))
    tier.connect()
    check(tier, *args)


def with_tier(route, check, *args):
    """Calls `check(tier, *args)` in a process of its own, as the mover would."""
    with route.far(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_run, route.url, check, *args).result()


def publish(start_host, route, chains, **options):
    writer = start_host(inside=route.near, **route.writer, **options)
    for namespace, hashes in chains.items():
        writer.save(hashes, namespace)
    if "tiers" in route.writer:
        writer.wait_for_count("written_blocks", sum(map(len, chains.values())))
    return writer


def keys_of(hashes):
    return [Name(NAMESPACE, block_hash).key for block_hash in hashes]


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize(("block_bytes", "length"), [(1, 100), (6_000_001, 5)])
def test_another_pool_gets_the_prefix_that_was_written_and_nothing_else(
    make_route, start_host, kind, block_bytes, length
):
    route, hashes = make_route(kind), chain("a", length + 3)
    publish(start_host, route, {NAMESPACE: hashes[:length]}, block_bytes=block_bytes)
    reader = start_host(inside=route.far, block_bytes=block_bytes, **route.reader).wait_for_tiers()

    assert reader.fetch(chain("b", 4)) == []
    assert reader.fetch(hashes) == list(range(length))
    assert (reader.count("fetched_blocks"), reader.count("fetched_bytes")) == (length, length * block_bytes)
    assert reader.count("damaged_blocks") == reader.count("timeouts") == 0
    with route.far():
        assert admin.probe(parse_tier(route.url), reader.settings, timeout=90) == admin.Result(True)


def _answers_in_order(tier, hashes):
    keys = keys_of(hashes)
    expected = [index % 2 == 0 for index in range(len(keys))]

    def ask(_):
        assert list(tier.contains(keys)) == expected
        return tier.load(keys)

    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(ask, range(8)))  # All are kept, so a buffer that is reused would show.
    for loaded in answers:
        assert [block is not None for block in loaded] == expected
        for block_hash, block in zip(hashes[::2], loaded[::2], strict=True):
            assert content(NAMESPACE, block_hash).tobytes() in bytes(block)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_threads_get_one_answer_for_each_key_in_order(make_route, start_host, kind):
    route, hashes = make_route(kind), chain("a", 12)
    publish(start_host, route, {NAMESPACE: hashes[::2]})
    start_host(inside=route.far, **route.reader).wait_for_tiers()
    with_tier(route, _answers_in_order, hashes)


def _saves_twice_and_removes(tier):
    first, second, absent = keys_of(chain("a", 3))
    for _ in range(2):
        tier.save({first: memoryview(b"one"), second: memoryview(b"two")})
    tier.remove([first, absent])
    assert list(tier.contains([first, second])) == [False, True]
    lent = bytearray(b"new")
    tier.save({first: memoryview(lent).toreadonly()})
    lent[:] = b"bad"
    assert [bytes(block) for block in tier.load([first, second])] == [b"new", b"two"]


@pytest.mark.parametrize("kind", WRITABLE_KINDS)
def test_saving_twice_and_removing_what_is_gone_are_no_faults(make_route, kind):
    with_tier(make_route(kind), _saves_twice_and_removes)


def _swap_in_another_block(tier, hashes):
    victim, other = keys_of(hashes[2:4])
    tier.remove([victim])
    tier.save({victim: memoryview(bytes(tier.load([other])[0]))})


@pytest.mark.parametrize("kind", WRITABLE_KINDS)
def test_a_wrong_block_is_a_miss_even_without_verify_and_is_replaced(make_route, start_host, kind, caplog):
    route, hashes = make_route(kind), chain("a", 6)
    publish(start_host, route, {NAMESPACE: hashes})
    with_tier(route, _swap_in_another_block, hashes)
    reader = start_host(inside=route.far, verify=False, **route.reader).wait_for_tiers()

    held = reader.fetch(hashes)
    assert held[:2] == [0, 1] and 2 not in held
    assert reader.count("damaged_blocks") == 1
    assert "returned a damaged block" in caplog.text

    reader.save(hashes)  # The engine has recomputed it.
    reader.wait_for_count("written_blocks", 1)
    assert start_host(inside=route.far, **route.reader).wait_for_tiers().fetch(hashes) == list(range(6))


@pytest.mark.parametrize("kind", WRITABLE_KINDS)
def test_clear_takes_one_model_or_all_and_spares_a_neighbouring_tier(make_route, start_host, kind):
    route, neighbour, other_model = make_route(kind), make_route(kind), namespace_digest({"weights": "other"})
    writer = start_host(route.url, neighbour.url, inside=route.near)
    writer.save(chain("a", 5))
    writer.save(chain("a", 3), other_model)
    writer.wait_for_count("written_blocks", 16)

    with route.near():
        assert admin.clear(parse_tier(route.url), writer.settings, other_model[:8]) == admin.Result(True, "", 3)
        assert admin.clear(parse_tier(route.url), writer.settings) == admin.Result(True, "", 5)
        assert admin.clear(parse_tier(neighbour.url), writer.settings) == admin.Result(True, "", 8)
    writer.mover.offer(NAMESPACE, chain("a", 5))
    wait_until(lambda: writer.count("written_blocks") == 26, "both tiers to be written again")


def test_clear_says_that_a_peer_is_read_only(make_route):
    route = make_route("peer")
    with route.far():
        result = admin.clear(parse_tier(route.url), Settings())
    assert not result.is_ok and "read-only" in result.message


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_an_unknown_option_is_refused(make_route, kind):
    with pytest.raises(SettingError, match="no option 'timeuot'; the nearest valid choice is 'timeout'"):
        make_tier(parse_tier(make_route(kind).url + "&timeuot=1"), Context())


@pytest.mark.parametrize("kind", KINDS)
def test_a_block_that_was_damaged_in_the_writers_pool_is_a_miss(make_route, start_host, kind):
    route, hashes = make_route(kind), chain("a", 4)
    writer = start_host(inside=route.near, **route.writer)
    writer.put(hashes)
    with open(writer.store.directory.path_of(f"blocks/{keys_of(hashes)[2]}"), "r+b") as segment:
        segment.seek(999)
        segment.write(bytes(8))
    if kind != "peer":
        writer.mover.offer(NAMESPACE, hashes)
        writer.wait_for_count("written_blocks", 4)
    reader = start_host(inside=route.far, verify=False, **route.reader).wait_for_tiers()
    assert reader.fetch(hashes) in ([0, 1], [0, 1, 3])
    assert reader.count("damaged_blocks") == (kind != "peer")  # Nobody else could delete a peer's, so it checks them.
