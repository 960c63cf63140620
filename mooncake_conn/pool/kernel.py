"""The native kernel, if it was built. Each function that calls it has a twin in Python, which runs otherwise.

The kernel does the plain case of an operation for a whole batch. Whatever it refuses, Python judges.
"""

from typing import TYPE_CHECKING

import xxhash

FIX = "Install a C compiler and Python's headers (Debian: gcc python3-dev), then reinstall with pip's --no-cache-dir."

if TYPE_CHECKING:
    from . import _native

    native = _native
    is_native: bool
else:
    try:
        from . import _native as native
    except ImportError:
        native = None
    is_native = native is not None


def xxh3(data: bytes | memoryview, seed: int = 0) -> int:
    return native.checksum(data, seed) if is_native else xxhash.xxh3_64_intdigest(data, seed)


def describe() -> str:
    """Return a sentence that says which code copies blocks."""
    if is_native:
        return f"Blocks are copied by the native kernel ({native.instruction_sets()[0]})."
    return "Blocks are copied in Python, which is much slower, because the native kernel was not built."
