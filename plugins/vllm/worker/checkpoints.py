"""Finds the files that vLLM loaded a model from, and digests them."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader.weight_utils import filter_files_not_needed_for_inference

from mooncake_conn.weights import UnknownWeightsError, digest_files, matching_files

from ...common.weights.files import local_copy
from .. import compat

_SAFETENSORS = "*.safetensors"
_MISTRAL = "consolidated*.safetensors"

# By load format, in the order in which vLLM tries them.
_PATTERNS = {
    "auto": (_MISTRAL, _SAFETENSORS, "*.bin", "*.pt"),
    "hf": (_SAFETENSORS, "*.bin", "*.pt"),
    "bitsandbytes": (_SAFETENSORS, "*.bin", "*.pt"),
    "mistral": (_MISTRAL,),
    "pt": ("*.pt",),
    **dict.fromkeys(("safetensors", "fastsafetensors", "instanttensor", "runai_streamer"), (_SAFETENSORS,)),
    **dict.fromkeys(("sharded_state", "runai_streamer_sharded"), (_SAFETENSORS,)),
    "gguf": ("*.gguf",),
}
_FORMATS_WITHOUT_INDEX = ("runai_streamer", "sharded_state", "runai_streamer_sharded")


def reads_files(load_config: Any) -> bool:
    return load_config.load_format in _PATTERNS


def model_digest(model_config: Any, load_config: Any, load_start_ns: int, model: Any = None) -> str:
    return digest_files(_model_files(model_config, load_config, model), load_start_ns)


def companions_digest(model_config: Any, load_config: Any) -> str | None:
    """Digest the code and the settings that come with a checkpoint. vLLM reads them at its start, and never again."""
    if not (model_config.quantization or model_config.trust_remote_code):
        return None
    try:
        files = _companion_files(_source(model_config, load_config), model_config)
        return digest_files(files) if files else None
    except UnknownWeightsError:
        return f"unknown {uuid.uuid4().hex}"  # It matches no other engine's.


def _source(model_config: Any, load_config: Any) -> Path:
    name = model_config.model_weights or model_config.model
    return local_copy(name, model_config.revision, load_config.download_dir)


def _model_files(model_config: Any, load_config: Any, model: Any) -> list[Path]:
    if not reads_files(load_config):
        raise UnknownWeightsError(f"--load-format {load_config.load_format} does not read them from plain files")
    if getattr(model, "secondary_weights", None):
        raise UnknownWeightsError("this model takes some of them from a second checkpoint")
    name = model_config.model_weights or model_config.model
    source = _source(model_config, load_config)
    commit = getattr(model_config.hf_config, "_commit_hash", None)
    if commit and not os.path.exists(name) and source.name != commit:
        raise UnknownWeightsError(f"{name} got a new revision after loading began")
    files = _weight_files(source, load_config.load_format, getattr(model, "allow_patterns_overrides", None))
    return files + _companion_files(source, model_config)


def _companion_files(source: Path, model_config: Any) -> list[Path]:
    companions = []
    if model_config.quantization:
        companions.append("*quant*config.json")
    if model_config.trust_remote_code:
        companions.append("*.py")
    return [file for pattern in companions for file in matching_files(source, pattern)] if source.is_dir() else []


def _weight_files(source: Path, load_format: str, pattern_overrides: list[str] | None) -> list[Path]:
    """Return the files that vLLM's loader reads. With several shards, their index comes last."""
    if source.is_file():
        return [source]
    patterns = pattern_overrides or _PATTERNS[load_format]
    follows_index = not pattern_overrides and load_format not in _FORMATS_WITHOUT_INDEX
    for pattern in patterns:
        files = matching_files(source, pattern)
        if not pattern.endswith(".safetensors"):
            if files:
                return [Path(name) for name in filter_files_not_needed_for_inference(list(map(str, files)))]
            continue
        index = source / ("consolidated" if pattern == _MISTRAL else "model")
        index = index.with_suffix(".safetensors.index.json")
        may_be_nested = pattern != _MISTRAL and compat.reads_shards_in_subfolders()
        if follows_index and index.is_file() and (files or may_be_nested):
            indexed = _indexed_files(index)
            files = indexed if files or any(file.exists() for file in indexed) else []
        if files:
            return [*files, index] if len(files) > 1 and index.is_file() else files
    raise UnknownWeightsError(f"{source} has no file like {' or '.join(patterns)}")


def _indexed_files(index: Path) -> list[Path]:
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [index.parent / name for name in sorted(names)]
    except (OSError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise UnknownWeightsError(f"{index} cannot be read ({error!r})") from None


def processor_digest(model_config: Any, load_start_ns: int) -> str:
    sources = {model_config.model: model_config.revision, model_config.tokenizer: model_config.tokenizer_revision}
    # Processors are fetched into the default cache, whatever --download-dir says.
    folders = [local_copy(name, revision) for name, revision in sources.items()]
    files = dict.fromkeys(file for folder in folders for file in sorted(folder.glob("*processor_config.json")))
    return digest_files(list(files), load_start_ns)
