"""The time of a weight update and its reset on real vLLM, with the connector against without it."""

import functools
import itertools
import statistics
import tempfile
from pathlib import Path

from tests.benchmarks.figures import Report, in_turns, ratios, scratch_pool, seconds
from tests.engine import updates
from tests.engine.answers import assert_same_answer, random_prompt
from tests.engine.models import make_model
from tests.engine.rig import Engine

SIZE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 32}
REPEATS = 7
TARGET = "<= 1.3"

# The last has no transport and no processing, only one copy in memory.
CASES = {
    "reload_weights from files": (updates.reload_files, TARGET),
    "vLLM's weight-update calls": (updates.transfer, TARGET),
    "load_weights alone, from memory": (updates.load_as_trl_does, None),
}


def timed(llm, update, folder):
    """An update, its reset, and the check of the weights that the next request would wait for."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    check = scheduler.connector._scheduler._weights.refresh if scheduler.connector else lambda: None
    return seconds(lambda: (update(llm, folder), llm.reset_prefix_cache(), check()))


def update_next(engine, update, folders):
    return engine.call(timed, update, next(folders))


def main():
    """On the newest vLLM, where linear layers keep their weights as on a GPU. No forward pass is timed."""
    report = Report("weights")
    with tempfile.TemporaryDirectory() as folder, scratch_pool() as pool:
        models = [make_model(Path(folder, str(seed)), seed=seed, **SIZE) for seed in range(3)]
        folders = [model.path for model in models[1:]]
        num_bytes = (folders[0] / "model.safetensors").stat().st_size
        options = {"prepare": updates.receive_from_files, **updates.TRANSFER}
        with (
            Engine(models[0], **options) as plain,
            Engine(models[0], {"pool": pool, "capacity": "64MiB"}, **options) as ours,
        ):
            for name, (update, target) in CASES.items():
                sides = {
                    side: functools.partial(update_next, engine, update, itertools.cycle(folders))
                    for side, engine in (("ours", ours), ("plain", plain))
                }
                in_turns(sides, 1)
                samples = in_turns(sides, REPEATS)
                assert_same_answer(plain.generate(random_prompt(40)), ours.generate(random_prompt(40)))
                assert ours.counts()["sharing"] and not ours.messages("WARNING")
                with_us, without = (statistics.median(side) * 1e3 for side in samples.values())
                detail = f"{with_us:.0f} ms against {without:.0f}, for {num_bytes >> 20} MiB"
                report.add(name, ratios(*samples.values()), target, detail=detail)


if __name__ == "__main__":
    main()
