"""Finds the local files of a model or a LoRA adapter, and identifies an adapter by their content."""

import os
import time
from pathlib import Path

from mooncake_conn.weights import UnknownWeightsError, digest_files, find_files

MAX_KNOWN_ADAPTERS = 4096
SETTLE_NS = 2 * 10**9  # The coarsest clock of a file system. Within it, a second write may leave the same times.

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


class AdapterDigests:
    """Digests adapters' files as they are now. A stale answer does no harm, since each worker checks what it loaded."""

    def __init__(self) -> None:
        self._digests: dict[object, str] = {}

    def digest(self, path: str) -> str:
        try:
            files = adapter_files(path)
            statuses = [os.stat(file) for file in files]
        except OSError as error:
            raise UnknownWeightsError(str(error)) from None
        version = tuple((each.st_dev, each.st_ino, each.st_size, each.st_ctime_ns) for each in statuses)
        digest = self._digests.get(version) or digest_files(files)
        if len(self._digests) >= MAX_KNOWN_ADAPTERS:
            self._digests.clear()
        if time.time_ns() - max(each.st_ctime_ns for each in statuses) > SETTLE_NS:
            self._digests[version] = digest
        return digest
