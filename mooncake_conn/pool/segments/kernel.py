"""The native kernel, if its build is current. Each function that calls it has a Python twin, which runs otherwise.

The C code works through a whole batch and stops at the first bad block. Python then handles that one.
"""

import zlib
from glob import glob
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from .threads import quota_cores

FIX = "Install a C compiler and Python's headers (Debian: gcc python3-dev), then reinstall with pip's --no-cache-dir."
_why_unused = "was not built"


def _sources_crc() -> int:
    """Return the checksum that setup.py gives to a build of the C files that are here now."""
    folder = Path(__file__).with_name("native")
    return zlib.crc32(b"".join((folder / name).read_bytes() for name in sorted(glob("*.[ch]", root_dir=folder))))


if TYPE_CHECKING:
    from . import _native

    native = _native
    is_native: bool
else:
    try:
        from . import _native as native
    except ImportError:
        native = None
    # After a `git pull` an editable install has new Python beside an old build, whose functions may mean other things.
    if native and getattr(native, "SOURCES_CRC", None) != _sources_crc():
        native = None
        _why_unused = "was built from another version's sources"
        FIX = "Install the package again with pip, which rebuilds the kernel if it finds a C compiler."
    is_native = native is not None

if is_native:
    native.limit_threads(quota_cores())


def xxh3(data: bytes | memoryview, seed: int = 0) -> int:
    return native.checksum(data, seed) if is_native else xxhash.xxh3_64_intdigest(data, seed)


def describe() -> str:
    """Return a sentence that says which code copies blocks."""
    if is_native:
        return f"Blocks are copied by the native kernel ({native.instruction_sets()[0]})."
    return f"Blocks are copied in Python, which is much slower, because the native kernel {_why_unused}."
