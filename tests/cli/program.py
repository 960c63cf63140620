"""The installed program, and pools for it to look at."""

import json
import os
import pty
import subprocess
import sysconfig
from pathlib import Path

from mooncake_conn import Pool, block_hashes

PROGRAM = Path(sysconfig.get_path("scripts"), "mooncake-conn")
BLOCK_BYTES = 60_000
SLOT_BYTES = -(-BLOCK_BYTES // os.sysconf("SC_PAGE_SIZE")) * os.sysconf("SC_PAGE_SIZE")


class Program:
    """Runs `mooncake-conn` with the options that every call shares, and checks its exit status."""

    def __init__(self, *shared):
        self._shared = shared

    def start(self, *arguments, env=None, **streams):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        command = list(map(str, (PROGRAM, *self._shared, *arguments)))
        return subprocess.Popen(command, env=inherited | (env or {}), text=True, **streams)

    def run(self, *arguments, status=0, text=None, **options):
        with self.start(*arguments, **options) as process:
            out, errors = process.communicate(text, timeout=120)
        assert process.returncode == status, out + errors
        assert "Traceback" not in errors, errors
        return out, errors

    def __call__(self, *arguments, **options):
        out, errors = self.run(*arguments, **options)
        assert not errors.strip(), errors
        return out

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options))

    def error(self, *arguments, **options):
        out, errors = self.run(*arguments, status=2, **options)
        assert not out, out
        return errors

    def answer(self, *arguments, typed, status=0):
        keyboard, terminal = pty.openpty()
        with open(keyboard, "w") as keys, open(terminal) as stdin:
            print(typed, file=keys, flush=True)
            return self.run(*arguments, status=status, stdin=stdin)


def fill(pool: Pool, model, count=10):
    """Stores the blocks of the prompt 0, 1, 2 and so on. Returns the namespace and the hashes."""
    blocks, hashes = pool.namespace({"model": model}), block_hashes(range(16 * count))
    assert blocks.put(hashes, [bytes([index]) * BLOCK_BYTES for index in range(count)]) == count
    return blocks, hashes


def num_readable(blocks, hashes):
    out = [bytearray(BLOCK_BYTES) for _ in hashes]
    count = blocks.get(hashes, out)
    assert out[:count] == [bytes([index]) * BLOCK_BYTES for index in range(count)]
    return count


def held_bytes(folder, pool):
    """The memory of a pool's files, as the kernel counts it."""
    statuses = [path.stat() for path in Path(folder).glob(f"mckv.{pool}.*") if path.is_file()]
    return sum({status.st_ino: status.st_blocks * 512 for status in statuses}.values())
