"""Copies a batch of blocks between segments and a caller's memory, and checksums them on the way."""

import contextlib
import errno
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from . import kernel, mapping, segment
from .buffers import ArrayRows, Blocks, pieces_of
from .directory import Directory, block_name
from .file import File
from .threads import for_each


class Target(NamedTuple):
    """A locked slot, and the block to write to it."""

    file: File
    block_hash: bytes
    size: int
    is_new: bool  # Mapping new pages would clear them first, so they are written through the descriptor.


def read_blocks(
    directory: Directory,
    namespace: bytes,
    hashes: Sequence[bytes],
    sizes: Sequence[int],
    blocks: Blocks,
    *,
    verify: bool,
) -> tuple[int, bool]:
    """Lock, check and copy each block, and return how many leading ones were intact and of the expected size.

    Also return whether the next one failed its checksum. Any other fault can be found without reading its payload.
    """
    if kernel.is_native:
        arguments = (directory.for_kernel, namespace, list(hashes), list(sizes), *for_kernel(blocks))
        return kernel.native.read_blocks(*arguments, verify, mapping.max_kept_mappings())
    _check_rows(blocks, sizes)
    failures = [(len(hashes), False)]

    def read_one(index: int) -> None:
        if index > failures[-1][0]:
            return
        is_corrupt = False
        with contextlib.suppress(OSError), directory.open(block_name(namespace, hashes[index])) as file:
            if file.try_lock(exclusive=False) and file.status.st_size == segment.slot_bytes(sizes[index]):
                memory = _content(file)
                key = segment.key_of(namespace, hashes[index])
                payload = segment.payload_of(memory, key, verify=False)
                if payload is not None and len(payload) == sizes[index]:
                    is_corrupt = verify and segment.payload_of(memory, key, verify=True) is None
                    if not is_corrupt:
                        pieces_of(blocks, index).fill_from(payload)
                        return
        failures.append((index, is_corrupt))

    for_each(read_one, len(hashes), sum(sizes))
    return min(failures)


def write_blocks(namespace: bytes, targets: Sequence[Target], blocks: Blocks, tenant: bytes) -> None:
    """Make each target a valid segment that holds its block."""
    _check_rows(blocks, [target.size for target in targets])

    def write_one(index: int) -> None:
        file, block_hash, size, is_new = targets[index]
        file.forget_status()
        if file.status.st_size != segment.slot_bytes(size) or not segment.is_safe_to_map(file):
            raise OSError(errno.EIO, os.strerror(errno.EIO))  # Something that ignores the lock has changed the file.
        kept = None if is_new else mapping.kept_mapping(file)
        memory = np.empty(segment.slot_bytes(size), np.uint8) if kept is None else kept
        key = segment.key_of(namespace, block_hash)
        pieces_of(blocks, index).copy_to(segment.begin(memory, key, size, tenant))
        segment.seal(memory, key)
        if kept is None:
            _write_all(file, memory)

    for_each(write_one, len(targets), sum(target.size for target in targets))


def for_kernel(blocks: Blocks) -> tuple[list[object], list[int] | None]:
    if isinstance(blocks, ArrayRows):
        return list(blocks.arrays), list(blocks.block_ids)
    return list(blocks), None


def _check_rows(blocks: Blocks, sizes: Sequence[int]) -> None:
    """Refuse what the kernel refuses. numpy would count a negative row from the end, and copy too few bytes."""
    if not isinstance(blocks, ArrayRows):
        return
    num_rows = min((len(array) for array in blocks.arrays), default=math.inf)
    if not all(0 <= row < num_rows for row in blocks.block_ids[: len(sizes)]):
        raise IndexError("A block's row is outside its arrays.")
    row_bytes = sum(array[:1].nbytes for array in blocks.arrays)
    if any(size != row_bytes for size in sizes):
        raise ValueError("A block's pieces do not add up to its size.")


def _content(file: File) -> mapping.Bytes:
    if not segment.is_safe_to_map(file):
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    kept = mapping.kept_mapping(file)
    if kept is not None:
        return kept
    memory = np.empty(file.status.st_size, np.uint8)
    done = 0
    while done < len(memory):  # One call moves 2 GiB at most.
        num_read = os.preadv(file.fd, [memory.data[done:]], done)
        if not num_read:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        done += num_read
    return memory


def _write_all(file: File, content: mapping.Bytes) -> None:
    done = 0
    while done < len(content):
        num_written = os.pwrite(file.fd, content.data[done:], done)
        if not num_written:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        done += num_written
