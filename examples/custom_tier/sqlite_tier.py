"""A tier of your own, in one class: {"tiers": ["sqlite:///var/cache/kv.db"]}. It never evicts."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence

from mooncake_conn.tiers import Buffer, Context, Tier, TierUrl


class SqliteTier(Tier):
    def __init__(self, url: TierUrl, context: Context) -> None:
        super().__init__(url, context)
        if url.host or not url.path:
            raise ValueError("use an absolute path, such as sqlite:///var/cache/kv.db")

    def connect(self) -> None:
        with contextlib.suppress(FileExistsError):
            os.close(os.open(self.url.path, os.O_CREAT | os.O_EXCL, 0o600))  # KV gives away its prompt.
        with self._transaction() as database:
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("CREATE TABLE IF NOT EXISTS blocks (key TEXT PRIMARY KEY, block BLOB)")

    def contains(self, keys: Sequence[str]) -> list[bool]:
        with self._transaction() as database:
            return [bool(database.execute("SELECT 1 FROM blocks WHERE key = ?", [key]).fetchone()) for key in keys]

    def load(self, keys: Sequence[str]) -> list[Buffer | None]:
        with self._transaction() as database:
            rows = [database.execute("SELECT block FROM blocks WHERE key = ?", [key]).fetchone() for key in keys]
        return [row[0] if row else None for row in rows]

    def save(self, blocks: Mapping[str, memoryview]) -> None:
        with self._transaction() as database:
            database.executemany("INSERT OR IGNORE INTO blocks VALUES (?, ?)", blocks.items())

    def remove(self, keys: Sequence[str]) -> None:
        with self._transaction() as database:
            database.executemany("DELETE FROM blocks WHERE key = ?", [[key] for key in keys])

    def list_headers(self, num_bytes: int) -> Iterator[tuple[str, Buffer]]:
        with self._transaction() as database:
            yield from database.execute("SELECT key, substr(block, 1, ?) FROM blocks", [num_bytes])

    def clear(self, prefix: str) -> int:
        with self._transaction() as database:
            return database.execute("DELETE FROM blocks WHERE key GLOB ?", [prefix + "*"]).rowcount

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """A connection for each call, since calls come from several threads."""
        with contextlib.closing(sqlite3.connect(self.url.path, self.url.timeout)) as database, database:
            yield database
