from collections.abc import Sequence

from _typeshed import ReadableBuffer

# A directory is the start of its files' paths, and its group or -1.
_Directory = tuple[bytes, int]

def checksum(data: ReadableBuffer, seed: int, /) -> int: ...
def measure(blocks: list[object], writable: bool, /) -> list[int]: ...

# `buffers` has the blocks if `rows` is None. Otherwise it has arrays, and `rows` has each block's row in them.
def read_blocks(
    directory: _Directory,
    namespace: bytes,
    hashes: list[bytes],
    sizes: list[int],
    buffers: Sequence[object],
    rows: list[int] | None,
    verify: bool,
    max_mappings: int,
    /,
) -> int: ...
def write_blocks(
    fds: list[int],
    namespace: bytes,
    hashes: list[bytes],
    sizes: list[int],
    buffers: Sequence[object],
    rows: list[int] | None,
    nonce: int,
    max_mappings: list[int],
    /,
) -> None: ...
def allocate(fds: list[int], sizes: list[int], /) -> int: ...

# The result is an array of C ints: a descriptor for each name, or -1.
def lock_slots(directory: _Directory, names: list[str], size: int, /) -> bytes: ...
def unlink_names(directory: _Directory, names: list[str], fds: list[int], /) -> None: ...
def link_names(directory: _Directory, sources: list[str], names: list[str], /) -> int: ...
def close_files(fds: list[int], /) -> None: ...

# The result is the address, and an object that keeps it mapped.
def keep_mapping(fd: int, device: int, inode: int, size: int, max_mappings: int, /) -> tuple[int, object] | None: ...
def drop_mapping(device: int, inode: int, /) -> None: ...
def drop_all_mappings() -> None: ...
def drop_truncated_mappings(num_checks: int, /) -> None: ...

# The best comes first, and is used by default.
def instruction_sets() -> list[str]: ...

# For tests and benchmarks. Zero threads means as many as there are free cores.
def use(instruction_set: str, num_threads: int, /) -> None: ...
