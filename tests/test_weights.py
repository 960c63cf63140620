"""Weights are known by their content, and unknown if their path may have led elsewhere when they were loaded."""

import os
import subprocess
import time

import pytest

from mooncake_conn import weights
from mooncake_conn.weights import UnknownWeightsError, digest_files, find_files

PATTERNS = ("*.safetensors", "*.bin")
COMPANIONS = ("*.index.json",)
SNAPSHOT = "hub/models--a--b/snapshots/c0"
TWO_CHECKPOINTS = """
    mkdir -p live/model next/model
    echo old > live/model/w.safetensors; echo new > next/model/w.safetensors
"""
HUB_CACHE = f"mkdir -p {SNAPSHOT} hub/models--a--b/blobs"
DOWNLOAD = f"echo old > hub/models--a--b/blobs/1; ln -s ../../blobs/1 {SNAPSHOT}/w.safetensors"


def digest(source, since_ns=None):
    return digest_files(find_files(source, PATTERNS, COMPANIONS), since_ns)


@pytest.fixture
def shell(tmp_path):
    """Runs commands, each in its own tick of the file system's coarse clock, and returns when the last ended."""

    def file_time():
        (tmp_path / "clock").touch()
        return (tmp_path / "clock").stat().st_ctime_ns

    def run(script):
        for command in filter(str.strip, script.replace("\n", ";").split(";")):
            subprocess.run(command, shell=True, cwd=tmp_path, check=True)
            end = file_time()
            while file_time() == end:
                time.sleep(0.001)
        return end

    return run


# What else there is, the path that is loaded, and what happens once loading has begun.
REPLACEMENTS = {
    "overwritten": ("", "live/model", "echo new > live/model/w.safetensors"),
    "overwritten with its times put back": (
        "touch -r live/model/w.safetensors next/model/w.safetensors",
        "live/model",
        "cp -p next/model/w.safetensors live/model",
    ),
    "changed and changed back": (
        "",
        "live/model",
        "echo new > live/model/w.safetensors; echo old > live/model/w.safetensors",
    ),
    "written through another hard link": ("ln live/model/w.safetensors alias", "live/model", "echo new > alias"),
    "renamed over": ("", "live/model", "mv next/model/w.safetensors live/model"),
    "hard-linked over": ("", "live/model", "ln -f next/model/w.safetensors live/model"),
    "symlinked over": ("", "live/model", "ln -sf ../../next/model/w.safetensors live/model"),
    "a shard added": ("", "live/model", "mv next/model/w.safetensors live/model/x.safetensors"),
    "a shard removed": ("echo x > live/model/x.safetensors", "live/model", "rm live/model/x.safetensors"),
    "removed, which uncovers another": ("echo new > live/model/w.bin", "live/model", "rm live/model/w.safetensors"),
    "index rewritten": (
        "echo x > live/model/x.safetensors; echo w > live/model/model.safetensors.index.json",
        "live/model",
        "echo x > live/model/model.safetensors.index.json",
    ),
    "folder copied anew": ("", "live/model", "rm -r live/model; cp -a next/model live"),
    "folder renamed over": ("", "live/model", "mv live/model gone; mv next/model live"),
    "folder renamed over, then marked": ("", "live/model", "rm -r live/model; mv next/model live; touch live/model/ok"),
    "parent renamed over": ("", "live/model", "mv live gone; mv next live"),
    "parent from the future renamed over": ("touch -d tomorrow next", "live/model", "mv live gone; mv next live"),
    "link to the folder repointed": ("ln -s live/model current", "current", "ln -sfn next/model current"),
    "older link renamed over": ("ln -s live/model current; ln -s next/model new", "current", "mv -T new current"),
    "link to the parent repointed": ("ln -s live current", "current/model", "ln -sfn next current"),
    "second link of a chain repointed": ("ln -s live b; ln -s b/model a", "a", "ln -sfn next b"),
    "folder behind a link renamed over": ("ln -s live/model current", "current", "mv live gone; mv next live"),
    "Kubernetes volume updated": (
        "mkdir volume; ln -s live/model ..data; ln -s ../..data/w.safetensors volume",
        "volume",
        "ln -sfn next/model ..data",
    ),
    "single file renamed over": ("echo old > live/w.gguf; echo new > w.gguf", "live/w.gguf", "mv w.gguf live"),
    "blob of the Hub's cache overwritten": (
        f"{HUB_CACHE}; {DOWNLOAD}",
        SNAPSHOT,
        "echo new > hub/models--a--b/blobs/1",
    ),
    "link of the Hub's cache replaced by a file": (
        f"{HUB_CACHE}; {DOWNLOAD}",
        SNAPSHOT,
        f"mv next/model/w.safetensors {SNAPSHOT}",
    ),
}

ORDINARY = {
    "nothing happens": ("", "live/model", "true"),
    "the files are read": ("", "live/model", "cat live/model/w.safetensors"),
    "a log beside the files grows": ("touch live/model/log", "live/model", "echo line >> live/model/log"),
    "every folder above is busy": ("", "live/model", "touch log live/log; mkdir live/checkpoint-2; rm log"),
    "a container copies a parent up": ("", "live/model", "chmod u+w live"),
    "behind links": ("ln -s live b; ln -s b/model a", "a", "ln -s next c"),
    "a path with dots": ("", "next/../live/./model", "touch next/log"),
    "a single file in a busy folder": ("echo old > live/w.gguf", "live/w.gguf", "touch live/log"),
    "downloaded by the loader": ("", SNAPSHOT, f"{HUB_CACHE}; {DOWNLOAD}; touch {SNAPSHOT}/tokenizer.json"),
    "a copied Hub cache gains a tokenizer": (
        f"{HUB_CACHE}; {DOWNLOAD}; touch hub/models--a--b/blobs/1",
        SNAPSHOT,
        f"touch {SNAPSHOT}/tokenizer.json",
    ),
}


@pytest.mark.parametrize("case", REPLACEMENTS)
def test_a_replacement_after_loading_began_is_unknown(shell, tmp_path, case):
    layout, source, replacement = REPLACEMENTS[case]
    since_ns = shell(TWO_CHECKPOINTS + layout)
    assert digest(tmp_path / source, since_ns) == digest(tmp_path / source)
    restart_ns = shell(replacement)
    with pytest.raises(UnknownWeightsError, match="changed after loading began"):
        digest(tmp_path / source, since_ns)
    assert digest(tmp_path / source, restart_ns) == digest(tmp_path / source)


@pytest.mark.parametrize("case", ORDINARY)
def test_an_ordinary_layout_is_known(shell, tmp_path, case):
    layout, source, meanwhile = ORDINARY[case]
    since_ns = shell(TWO_CHECKPOINTS + layout)
    expected = digest(tmp_path / "live/model")
    shell(meanwhile)
    assert digest(tmp_path / source, since_ns) == expected != digest(tmp_path / "next/model")


def test_a_write_during_the_digest_is_unknown(shell, tmp_path, monkeypatch):
    since_ns, digest_span = shell(TWO_CHECKPOINTS), weights._digest_span
    monkeypatch.setattr(weights, "_digest_span", lambda *span: (digest_span(*span), shell(f"echo new > {span[0]}"))[0])
    with pytest.raises(UnknownWeightsError, match="w.safetensors changed"):
        digest(tmp_path / "live/model", since_ns)


def test_every_byte_and_boundary_counts_and_no_name_does(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "SPAN_BYTES", 16)
    monkeypatch.setattr(weights, "READ_BYTES", 4)

    def digest_of(*shards):
        folder = tmp_path / f"[{len(os.listdir(tmp_path))}] *"
        folder.mkdir()
        for index, shard in enumerate(shards):
            (folder / f"{folder.name}-{index}.safetensors").write_bytes(shard)
        return digest(folder)

    data = bytes(range(1, 38))
    variants = [[data[:index] + b"\0" + data[index + 1 :]] for index in range(len(data))]
    variants += [[data], [data[:-1]], [data + b"\0"], [data[:16], data[16:]], [data[16:], data[:16]], [data, b""]]
    assert len({digest_of(*shards) for shards in variants}) == len(variants)
    assert digest_of(data) == digest_of(data)


def test_only_the_files_that_a_loader_reads_count(tmp_path):
    for name in ("w.safetensors", "._w.safetensors", "w.bin", "README.md", "w.safetensors.index.json", "quant.json"):
        (tmp_path / name).write_text(name)

    def names(*arguments):
        return [file.name for file in find_files(tmp_path, *arguments)]

    assert names(PATTERNS) == ["w.safetensors"]
    assert names(["*.pt", "*.bin"], ["quant.json", "absent.json"]) == ["w.bin", "quant.json"]


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ("true", "has no file like"),
        ("mkdir model; touch model/config.json", "has no file like"),
        ("mkdir model; ln -s gone model/w.safetensors", "cannot be read"),
        ("mkdir model; ln -s w.safetensors model/w.safetensors", "cannot be read"),
        ("mkdir -p model/w.safetensors; touch model/w.safetensors/part", "cannot be read"),
    ],
)
def test_files_that_cannot_be_read_are_unknown(shell, tmp_path, layout, reason):
    since_ns = shell(layout)
    with pytest.raises(UnknownWeightsError, match=reason):
        digest(tmp_path / "model", since_ns)
