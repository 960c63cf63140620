"""Brings a pool of format 1 up to format 2. A kill at any step leaves a pool that the next process finishes."""

import contextlib
import os

from ..index.table import VERSION
from ..segments.directory import BLOCK_NAME, SLOT_NAME, block_name
from ..slots.allocator import Slots

SHADOWS_NAME = "shadows"  # Format 1 kept hints for eviction here.


def migrate(slots: Slots) -> None:
    """Upgrade the table, and move the blocks' links into their private folder.

    Run it at every opening, since a process of an older release may have finished a write after the upgrade.
    """
    directory = slots.directory
    directory.prepare_links()
    if slots.table.version < VERSION:
        slots.table.upgrade()
    inodes = directory.inodes(with_links=False)
    if SHADOWS_NAME in inodes and directory.is_trusted(SHADOWS_NAME):
        directory.unlink(SHADOWS_NAME)
    old_links = list(filter(BLOCK_NAME.fullmatch, inodes))
    if not old_links:
        return
    rows = slots.table.rows
    new_names = {}  # By inode.
    for match in filter(None, map(SLOT_NAME.fullmatch, inodes)):
        slot = int(match[2], 16)
        if slot < rows.count and match[0] == slots.name_of(slot):
            new_names[inodes[match[0]]] = block_name(*rows.label_of(slot))
    for name in old_links:
        new_name = new_names.get(inodes[name], "")
        if new_name.endswith(name):
            with contextlib.suppress(FileNotFoundError):  # Another process has just moved it.
                os.rename(directory.path_of(name), directory.path_of(new_name))
        elif directory.is_trusted(name):
            directory.unlink(name)  # Its slot holds another block by now.
