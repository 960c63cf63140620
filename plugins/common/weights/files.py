"""Finds the local files of a model or a LoRA adapter, and identifies an adapter by their content."""

import os
import time
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from mooncake_conn.weights import UnknownWeightsError, digest_files, find_files

MAX_KNOWN_ADAPTERS = 4096
MAX_DIGESTS_AT_ONCE = 4
# Within one tick of a file system's clock, a second write may leave the same times.
FINE_TICK_NS = 20 * 10**6
COARSE_TICK_NS = 2 * 10**9

_ADAPTER_PATTERNS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")


def local_copy(name: str, revision: str | None = None, cache: str | None = None) -> Path:
    """Return a path as it is, or the folder of a Hub name in the local cache. Nothing is downloaded."""
    if os.path.exists(name):
        return Path(name)
    try:
        from huggingface_hub import snapshot_download

        # With no pattern, a snapshot counts as complete although it lacks files that the engine never wanted.
        folder = snapshot_download(name, revision=revision, cache_dir=cache, local_files_only=True, allow_patterns=[])
    except Exception:
        raise UnknownWeightsError(f"{name} is neither a local path nor in the Hugging Face cache") from None
    return Path(folder)


def adapter_files(path: str) -> list[Path]:
    return find_files(local_copy(os.path.expanduser(path)), _ADAPTER_PATTERNS, ["adapter_config.json"])


class _FileVersion(NamedTuple):
    """What changes when a file is written or replaced."""

    device: int
    inode: int
    size: int
    ctime_ns: int


class AdapterDigests:
    """Digests adapters' files as they are now: once for each version of them, and never on the caller's thread."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MAX_DIGESTS_AT_ONCE, "mooncake-conn-adapter")
        self._digests: OrderedDict[tuple[_FileVersion, ...], Future[str]] = OrderedDict()

    def digest(self, path: str) -> Future[str]:
        """Both this call and its result may raise UnknownWeightsError."""
        files, versions = _find_versions(path)
        digest = self._digests.pop(versions, None)
        if digest is None or (digest.done() and digest.exception()):
            digest = self._threads.submit(_compute_digest, path, files, versions)
        self._digests[versions] = digest
        if len(self._digests) > MAX_KNOWN_ADAPTERS:
            self._digests.popitem(last=False)
        return digest


def _find_versions(path: str) -> tuple[list[Path], tuple[_FileVersion, ...]]:
    try:
        files = adapter_files(path)
        statuses = [os.stat(file) for file in files]
    except OSError as error:
        raise UnknownWeightsError(str(error)) from None
    return files, tuple(_FileVersion(each.st_dev, each.st_ino, each.st_size, each.st_ctime_ns) for each in statuses)


def _compute_digest(path: str, files: list[Path], versions: tuple[_FileVersion, ...]) -> str:
    """Wait for the file system's clock to tick, and then digest. From then on no write can leave the same versions."""
    changed_ns = max(version.ctime_ns for version in versions)
    if time.time_ns() - changed_ns < COARSE_TICK_NS:
        has_whole_seconds = changed_ns % 10**9 == 0
        time.sleep((COARSE_TICK_NS if has_whole_seconds else FINE_TICK_NS) / 10**9)
    digest = digest_files(files)
    if _find_versions(path) != (files, versions):
        raise UnknownWeightsError(f"{path} changed while it was being read")
    return digest
