"""The identity of weights covers the files that vLLM's loader reads, and no others."""

import json
import time
from types import SimpleNamespace

import pytest
from vllm.config import LoadConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from mooncake_conn.weights import digest_files
from mooncake_conn_plugins.vllm.worker.checkpoints import model_digest
from tests.plugins.rig import RELEASE

pytestmark = pytest.mark.every_release

INDEX = "model.safetensors.index.json"
SHARDS = ["model-1.safetensors", "model-2.safetensors"]
NESTED = [f"tensors/{name}" for name in SHARDS]


def write(folder, names, indexed=SHARDS):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"weight_map": dict(enumerate(indexed))}) if name == INDEX else name)


def digest(folder, load_format):
    model = {"model": str(folder), "model_weights": "", "revision": None, "hf_config": None, "quantization": None}
    return model_digest(SimpleNamespace(**model, trust_remote_code=False), LoadConfig(load_format), time.time_ns())


@pytest.mark.parametrize(
    ("load_format", "read", "ignored"),
    [
        ("auto", ["pytorch_model.bin"], ["training_args.bin", "optimizer.bin", "scheduler.pt"]),
        ("auto", ["model.pt"], ["optimizer.pt", "scaler.pt"]),
        ("auto", ["model.safetensors"], ["pytorch_model.bin", "._model.safetensors"]),
        ("auto", [*SHARDS, INDEX], ["adapter_model.safetensors", "old.safetensors.index.json"]),
        ("auto", ["consolidated.safetensors"], [*SHARDS, INDEX]),
        ("hf", [*SHARDS, INDEX], ["consolidated.safetensors"]),
        ("auto", SHARDS, []),
        *([("auto", [*NESTED, INDEX], ["pytorch_model.bin"])] if RELEASE >= 35 else []),
    ],
)
def test_the_digest_is_that_of_the_files_that_the_loader_reads(tmp_path, load_format, read, ignored):
    write(tmp_path, read + ignored, indexed=NESTED if NESTED[0] in read else SHARDS)
    loaded = DefaultModelLoader(LoadConfig(load_format))._prepare_weights(str(tmp_path), None, None, True, None)[1]
    assert sorted(loaded) == [str(tmp_path / name) for name in read if name != INDEX]
    assert digest(tmp_path, load_format) == digest_files([tmp_path / name for name in read])


def test_a_sharded_state_reads_its_parts_whatever_a_copied_index_says(tmp_path):
    names = ["model-rank-0-part-0.safetensors", "model-rank-1-part-0.safetensors", INDEX]
    write(tmp_path, names)
    assert digest(tmp_path, "sharded_state") == digest_files([tmp_path / name for name in names])
