"""Writes tests/data/released. Run it in a checkout of the release:

python -m tests.data.record_release
"""

import dataclasses
import functools
import json
import tarfile
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests import released
from tests.cli.program import Program
from tests.engine import rig
from tests.engine.models import make_idefics, make_model
from tests.engine.process import CPU_BUILD

Engine = functools.partial(rig.Engine, release=CPU_BUILD)

COMMANDS = ("", "status", "doctor", "hash", "check", "clear", "resize", "replay")
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "initializer_range": 0.2}


def pack(name, folder):
    with tarfile.open(released.FOLDER / f"{name}.tar.gz", "w:gz") as archive:
        for file in sorted(folder.iterdir()):
            archive.add(file, file.name)


def record(stack):
    def new_folder():
        return Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))

    def start_engine(*args, **kwargs):
        return stack.enter_context(Engine(*args, **kwargs))

    def identity(pool_dir):
        return Program("--directory", pool_dir).json("status")["pools"][0]["engines"][0]["model_id"]

    pack("llama", make_model(new_folder(), **SMALL).path)
    idefics = make_idefics(new_folder()).path
    (idefics / "model.safetensors").unlink()
    pack("idefics", idefics)

    surface = {}
    model = released.text_model(new_folder())
    pool_dir = new_folder()
    settings = {"directory": pool_dir, "pool": released.POOL, "capacity": "1MiB"}
    with Engine(model, settings, served_model_name="tiny") as engine:
        surface["answer"] = dataclasses.asdict(engine.generate(released.PROMPT)) | {"first_token_seconds": 0}
        surface["identity"] = identity(pool_dir)
    pack("pool", pool_dir)

    pool_dir = new_folder()
    with Engine(released.multimodal_model(new_folder()), {"directory": pool_dir, "capacity": "1MiB", "model_id": "v1"}):
        surface["multimodal identity"] = identity(pool_dir)

    surface["flags"] = {command: released.flags_of(command) for command in COMMANDS}
    surface["fields"] = released.fields_without_engines(new_folder(), new_folder())
    surface |= released.surface_of_engines(start_engine, model, new_folder(), new_folder(), rig.free_port())
    (released.FOLDER / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")


if __name__ == "__main__":
    with ExitStack() as resources:
        record(resources)
