"""The connector's own counts. vLLM's `num_cached_tokens` includes failed loads, and the last token of a whole hit."""

import re
import time
from collections import Counter

from tests.engine.answers import assert_same_answer

PREFIX = "vllm:mooncake_conn_"
WAIT_SECONDS = 60


def parse_counts(exposition):
    """Our metrics by short name, summed over engines: `hit_tokens`, `failed_loads`, `failed_loads damaged`."""
    from prometheus_client.parser import text_string_to_metric_families

    counts = Counter()
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            if sample.name.startswith(PREFIX) and not sample.name.endswith("_created"):
                name = sample.name.removeprefix(PREFIX).removesuffix("_total")
                counts[name] += sample.value
                if label := sample.labels.get("reason") or sample.labels.get("tier"):
                    counts[f"{name} {label}"] += sample.value
    return counts


def parse_metric(exposition, name):
    """The sum of any metric's samples."""
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(exposition)
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def parse_messages(log, level=None):
    """The text of our log lines, of one level (`INFO`, `WARNING`, `ERROR`) or of all."""
    return re.findall(rf"^.*?\b{level or '[A-Z]+'} \d\d-\d\d .*?\] mooncake-conn: (.*)$", log, re.MULTILINE)


def wait_until(condition, what):
    deadline = time.monotonic() + WAIT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}"
        time.sleep(0.05)
    return result


def assert_served(engine, prompt, cold, hit_tokens, *, failed_loads=0, **request):
    """Asks an `Engine` or a `Server`. It must answer as `cold` did, with exactly this many tokens from the pool."""
    before = engine.counts()
    answer = engine.generate(prompt, **request)
    added = engine.counts() - before
    assert_same_answer(cold, answer)
    found, wanted = (added["hit_tokens"], added["failed_loads"]), (hit_tokens, failed_loads)
    assert found == wanted, f"hit tokens and failed loads are {found}, not {wanted}: {dict(added)}"
    return answer
