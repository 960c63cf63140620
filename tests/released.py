"""Reads the public surface as a user meets it. tests/data/released holds what these functions gave for version 0.1.0.

tests/data/record_release.py wrote those files. Never record them again to make a test pass.
"""

import json
import re
import tarfile
from pathlib import Path

from tests.cli.program import Program
from tests.engine.answers import random_prompt
from tests.engine.counts import PREFIX
from tests.engine.models import Model
from tests.engine.rig import _exposition
from tests.engine.segments import block_files, damage

FOLDER = Path(__file__).parent / "data" / "released"
POOL = "released"
BLOCK_SIZE = 32
STORED_TOKENS = 3 * BLOCK_SIZE
PROMPT = random_prompt(STORED_TOKENS + 5)


def recorded(name):
    return json.loads((FOLDER / "surface.json").read_text())[name]


def unpack(name, folder):
    with tarfile.open(FOLDER / f"{name}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        archive.extractall(folder)
    return folder


def text_model(folder):
    return Model(unpack("llama", folder), {"block_size": BLOCK_SIZE})


def multimodal_model(folder):
    """It has no weights, so its engine needs a `model_id`."""
    options = {"block_size": BLOCK_SIZE, "limit_mm_per_prompt": {"image": 1}, "load_format": "dummy"}
    return Model(unpack("idefics", folder), options)


def flags_of(command):
    usage_and_options = Program()(*command.split(), "--help")
    heads = re.findall(r"^  (-.*?)(?:  |$)", usage_and_options, re.MULTILINE)
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", " ".join(heads))))


def json_fields(value, path):
    """Returns the path and the type of each value that is not null, such as `status.pools[].blocks: number`."""
    if isinstance(value, dict):
        return {path}.union(*(json_fields(each, f"{path}.{key}") for key, each in value.items()))
    if isinstance(value, list):
        return {path}.union(*(json_fields(each, f"{path}[]") for each in value))
    if value is None:
        return {path}
    kind = {bool: "boolean", str: "string", int: "number", float: "number"}[type(value)]
    return {path, f"{path}: {kind}"}


def fields_without_engines(pool_dir, tier_dir):
    """Runs every command on the stored pool, and returns the fields of their reports."""
    unpack("pool", pool_dir)
    cli = Program("--directory", pool_dir, "--pool", POOL)
    trace = '{"input_length": 1024, "hash_ids": [0, 1]}\n' * 2
    fields = json_fields(cli.json("status"), "status")
    fields |= json_fields(cli.json("hash", *PROMPT), "hash")
    fields |= json_fields(Program().json("replay", "-", "--bytes-per-token", "1KiB", text=trace), "replay")
    cli("check", "--fix")  # This upgrades the pool.
    damage(block_files(pool_dir)[0])
    for command, *arguments in (
        ("check", "--fix"),
        ("resize", "2MiB"),
        ("clear", "--yes", "--model", "tiny"),
        ("clear", "--yes", "--remove", "--tier", tier_dir),
    ):
        output, _ = cli.run(command, *arguments, "--json")
        fields |= json_fields(json.loads(output), command)
    return sorted(fields)


def metric_labels(engine):
    """Returns each of our samples with its labels' names, and with its reason if it has one."""
    from prometheus_client.parser import text_string_to_metric_families

    found = set()
    for family in text_string_to_metric_families(engine.run(_exposition)):
        for sample in family.samples:
            if sample.name.startswith(PREFIX) and not sample.name.endswith("_created"):
                labels = ",".join(sorted(sample.labels))
                found.add(f"{family.type} {sample.name}{{{labels}}} {sample.labels.get('reason', '')}".strip())
    return found


def surface_of_engines(start_engine, model, pool_dir, tier_dir, port):
    """Starts two engines that cannot share, and returns their metrics and the fields of the reports on them."""
    settings = {"directory": pool_dir, "capacity": "1MiB"}
    first = start_engine(model, {**settings, "tiers": [tier_dir], "listen": f"127.0.0.1:{port}"})
    first.generate(PROMPT)
    start_engine(model, settings, dtype="bfloat16")
    cli = Program("--directory", pool_dir)
    fields = json_fields(cli.json("status"), "status") | json_fields(cli.json("doctor", status=1), "doctor")
    return {"metrics": sorted(metric_labels(first)), "fields with engines": sorted(fields)}
