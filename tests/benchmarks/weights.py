"""The time of a weight update and its reset on real vLLM, with the connector against without it."""

import statistics
import tempfile
from pathlib import Path

from tests.benchmarks.figures import Report, in_turns, ratios, scratch_pool, seconds
from tests.benchmarks.real_model import Engine
from tests.engine import updates
from tests.engine.answers import assert_same_answer, random_prompt
from tests.engine.models import make_model

SIZE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 32}
REPEATS = 7
TARGET = "<= 1.25"

# The last has no transport and no processing, only one copy in memory.
CASES = {
    updates.receive_from_files: {
        "reload_weights from files": (updates.reload_files, TARGET),
        "vLLM's weight-update calls": (updates.transfer, TARGET),
    },
    updates.keep_linear_weights: {"load_weights alone, from memory": (updates.load_one_by_one, TARGET)},
}


def timed(llm, update, folder):
    return seconds(lambda: (update(llm, folder), llm.reset_prefix_cache()))


def main():
    report = Report("weights")
    with tempfile.TemporaryDirectory() as folder, scratch_pool() as pool:
        model = make_model(Path(folder), **SIZE)
        num_bytes = (model.path / "model.safetensors").stat().st_size
        for prepare, cases in CASES.items():
            options = {"prepare": prepare, **updates.TRANSFER}
            with (
                Engine(model, **options) as plain,
                Engine(model, {"pool": pool, "capacity": "64MiB"}, **options) as ours,
            ):
                for name, (update, target) in cases.items():
                    sides = {
                        side: lambda engine=engine, update=update: engine.call(timed, update, model.path)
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
