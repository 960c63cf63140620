"""mooncake://: Mooncake Store, through its makers' client."""

import functools
import os
import re
import socket
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from ...settings import Share, TierUrl, format_size, parse_address, parse_size
from ..base import Batching, Buffer, Context, Tier, TierError, require_extra
from ..blocks import PREFIX

DEFAULT_PORT = 50051
DEFAULT_BUFFER = "512MiB"
MAX_LOAD_BYTES = 32 << 20
LOADS_PER_BUFFER = 28  # Three for each of the mover's eight turns, and the rest for writes.

_ERRORS = {
    -200: "the store has no room. Lend it memory with mooncake_client",
    -600: "the client refused the call. Check `protocol` and `devices`, and that `buffer` is several times a block",
    -800: "a transfer failed. Check that the hosts which lend memory are up",
    -900: "the master does not answer",
    -901: "the master does not answer in time",
}


class MooncakeTier(Tier):
    options = ("host", "metadata", "protocol", "devices", "buffer")

    def __init__(self, url: TierUrl, context: Context) -> None:
        super().__init__(url, context)
        self._master = parse_address(url.host, DEFAULT_PORT)
        if not re.fullmatch(r"[\w/-]*", url.path, re.ASCII):
            raise ValueError("use letters, digits, dashes and underscores in its prefix")
        self._prefix = "/".join([*filter(None, url.path.split("/")), PREFIX, ""])
        size = parse_size(url.options.get("buffer", DEFAULT_BUFFER))
        if isinstance(size, Share):
            raise ValueError(f"give its buffer as a size, such as {DEFAULT_BUFFER}")
        self._buffer_bytes = size
        # Loads take turns, so a few large ones are faster than many small ones.
        self.batching = Batching(load_bytes=min(size // LOADS_PER_BUFFER, MAX_LOAD_BYTES), num_loads_ahead=2)
        require_extra("mooncake", "mooncake")
        self._client: Any = None
        self._loading = threading.Lock()  # A call spins while it waits, so a second one only takes a core away.

    def connect(self) -> None:
        try:
            with socket.create_connection(self._master, self.url.timeout) as connection:
                own_address = connection.getsockname()[0]
                # A frozen master still accepts, but only a live one hangs up in turn. Waiting for it inside the
                # client's `setup` would hold the GIL, and with it every other tier.
                connection.shutdown(socket.SHUT_WR)
                connection.recv(1)
        except OSError as error:
            raise TierError(f"mooncake_master does not answer at {self._master} ({error})") from None
        if self._client is None:
            self._client = self._set_up(own_address)
        self.contains(["probe"])

    def contains(self, keys: Sequence[str]) -> list[bool]:
        return [_checked(code) == 1 for code in self._client.batch_is_exist(self._names(keys))]

    def load(self, keys: Sequence[str]) -> list[Buffer | None]:
        with self._loading:
            handles = self._client.batch_get_buffer(self._names(keys))
        # The client gives None for every kind of failure, and only a block that is gone is a plain miss.
        failed = [key for key, handle in zip(keys, handles, strict=True) if handle is None]
        if failed and any(self.contains(failed)):
            raise TierError(f"{_ERRORS[-800]}, and that `buffer` ({format_size(self._buffer_bytes)}) holds 40 blocks")
        return [None if handle is None else memoryview(handle) for handle in handles]

    def save(self, blocks: Mapping[str, memoryview]) -> None:
        _checked(self._client.put_batch(self._names(list(blocks)), list(blocks.values())))

    def remove(self, keys: Sequence[str]) -> None:
        self._client.batch_remove(self._names(keys), force=True)  # Our own lookup has leased them.

    def clear(self, prefix: str) -> int:
        return _checked(self._client.remove_by_regex(f"^{self._prefix}{re.escape(prefix)}", force=True))

    def _names(self, keys: Sequence[str]) -> list[str]:
        return [self._prefix + key for key in keys]

    def _set_up(self, own_address: str) -> Any:
        seconds = max(1, round(self.url.timeout))
        defaults = {
            "MC_RPC_TIMEOUT_MS": 1000 * seconds,
            "MC_RPC_CONNECT_TIMEOUT_MS": 1000,
            "MC_TCP_STATUS_TIMEOUT_SEC": seconds,
            "MC_TRANSFER_TIMEOUT": max(5, seconds),
            "MC_STORE_CLIENT_SETUP_RETRIES": 1,
        }
        for name, value in defaults.items():
            os.environ.setdefault(name, str(value))
        if "MC_LOG_LEVEL" not in os.environ:
            _silence_native_log()
        try:
            from mooncake.store import MooncakeDistributedStore
        except ImportError as error:
            fix = "On Debian or Ubuntu, run `apt install libibverbs1 libnuma1 libcurl4`"
            if "libcuda" in str(error):
                fix = "This client needs CUDA. On a host without it, uninstall that and use the extra `mooncake`"
            raise TierError(f"{error}. {fix}") from None

        options = self.url.options
        client = MooncakeDistributedStore()
        status = client.setup(
            options.get("host", own_address),
            options.get("metadata", "P2PHANDSHAKE"),
            0,  # It lends no memory of its own, since those blocks would go with the engine.
            self._buffer_bytes,
            options.get("protocol", "tcp"),
            options.get("devices", ""),
            str(self._master),
        )
        _checked(status)
        return client


@functools.cache
def _silence_native_log() -> None:
    """Discard the client's log, which at its quietest has a line for each failed block. Python's errors still show."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)


def _checked(code: int) -> int:
    if code < 0:
        raise TierError(f"{_ERRORS.get(code, 'its client failed. Set MC_LOG_LEVEL=INFO for its log')} (error {code})")
    return code
