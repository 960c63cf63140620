import pytest

from mooncake_conn.identity import ALGORITHM_FACT, MAX_FACTS_BYTES, SEED_FACT, differences, namespace_digest


def test_the_order_of_facts_does_not_matter():
    assert namespace_digest({"a": 1, "b": {"c": 2, "d": 3}}) == namespace_digest({"b": {"d": 3, "c": 2}, "a": 1})


def test_facts_that_only_look_alike_are_different_namespaces():
    values = [1, 1.0, True, "1", b"1", [1], None, "", "float16", "bfloat16", ["a", "b"], ["ab"], ["b", "a"]]
    assert len({namespace_digest({"x": value}) for value in values}) == len(values)


def test_the_parts_of_one_model_differ_and_start_with_its_digest():
    digests = {namespace_digest("model", part) for part in (None, {"heads": [0, 4]}, {"heads": [4, 8]})}
    assert len(digests) == 3
    assert {digest[:8] for digest in digests} == {namespace_digest("model")[:8]} != {namespace_digest("other")[:8]}


def test_facts_that_cannot_be_stored_are_refused():
    loop = []
    loop.append(loop)
    for facts in (object(), {"model": len}, "\ud800"):
        with pytest.raises(TypeError, match="CBOR"):
            namespace_digest(facts)
    with pytest.raises(ValueError, match="contain themselves"):
        namespace_digest(loop)
    with pytest.raises(ValueError, match=f"limit is {MAX_FACTS_BYTES}"):
        namespace_digest("x" * MAX_FACTS_BYTES)


def test_a_difference_names_the_fact_both_values_and_the_fix():
    ours = {"other": {"deep": 1, "same": 2}, SEED_FACT: "default", "dtype": "float16"}
    theirs = {"other": {"deep": 1.0, "same": 2}, SEED_FACT: "digest 12", "dtype": "float16", "new": 3}
    found = differences(ours, theirs, {SEED_FACT: "give them the same PYTHONHASHSEED"})
    assert [difference[:3] for difference in found] == [
        (SEED_FACT, "default", "digest 12"),
        ("other.deep", "1", "1.0"),
        ("new", "unset", "3"),
    ]
    assert "the same PYTHONHASHSEED" in str(found[0])
    assert differences(ours, ours, {}) == []


def test_another_process_cannot_write_control_characters_or_long_text_to_the_log():
    (difference,) = differences({}, {"a\nb": "\x1b[2J" + "x" * 10_000}, {"a\nb": "\x1b"})
    assert str(difference).isprintable()
    assert len(str(difference)) < 300


def test_a_seed_that_is_unset_in_both_is_not_blamed_for_the_algorithm():
    sha256 = {ALGORITHM_FACT: "sha256", SEED_FACT: "default"}
    for seed, named in {"random": [ALGORITHM_FACT], "digest 12": [ALGORITHM_FACT, SEED_FACT]}.items():
        found = differences(sha256, {ALGORITHM_FACT: "xxhash", SEED_FACT: seed}, {})
        assert [each.fact for each in found] == named


def test_a_kernel_block_is_named_only_if_the_block_size_does_not_explain_it():
    def facts(block_size, kernel_block):
        layers = {"0": {"block_size": block_size, "kernel block": [kernel_block, 64]}}
        return {"block size": block_size, "hash block size": block_size, "layers": layers}

    assert [each.fact for each in differences(facts(32, 32), facts(128, 128), {})] == ["block size"]
    assert [each.fact for each in differences(facts(32, 32), facts(32, 16), {})] == ["layers.0.kernel block"]
