"""Tenants, for `status` and `clear`. A salt is turned into its digest at once, and never shown."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from getpass import getpass
from typing import Any

import numpy as np
from rich.console import RenderableType

from ..pool.admin.hit_counters import Counts
from ..pool.index.table import NO_OWNER, Table
from ..pool.segments.stamp import NO_SALT, UNKNOWN_TENANT, tenant_of
from ..settings import format_size
from .inspect import Model
from .output import CommandError, counted, table

MAX_LISTED_TENANTS = 20
MAX_SHOWN_TENANTS = 5
MAX_SALT_LENGTH = 1 << 20


def chosen_tenant(options: Namespace) -> bytes | None:
    if options.salt is None:
        tenant: bytes | None = options.tenant
        return tenant
    salt, *others = options.salt
    if others:
        raise CommandError("Give one --salt, and run the command once for each tenant.")
    if salt == "-":
        salt = getpass("Salt: ") if sys.stdin.isatty() else sys.stdin.readline(MAX_SALT_LENGTH).rstrip("\r\n")
    if not salt:  # More often an unset variable than a wish.
        raise CommandError("The salt is empty. For the requests that have none, use --no-salt.")
    return tenant_of(salt)


def name_of(pool: Table, owner: int) -> str:
    names = {NO_OWNER: "unowned", pool.owner_of(NO_SALT): "no salt"}
    return names.get(owner, f"{owner:08x}")


def whose(tenant: bytes) -> str:
    """Return words to follow "blocks"."""
    return {UNKNOWN_TENANT: "with no owner", NO_SALT: "with no salt"}.get(tenant, "with that salt")


def count_blocks(pool: Table, tenant: bytes) -> tuple[int, int]:
    """Return a tenant's blocks and their bytes."""
    rows = pool.rows
    sizes = rows.size[rows.blocks() & (rows.owner == pool.owner_of(tenant))]
    return len(sizes), int(sizes.sum())


def read_tenants(pool: Table, models: Sequence[Model], chosen: bytes | None) -> dict[str, Any]:
    """Describe the largest tenants, or the chosen one."""
    rows = pool.rows
    is_block = rows.blocks()
    owners = rows.owner[is_block]
    sizes = rows.size[is_block]
    known, which = np.unique(owners, return_inverse=True)
    largest = known[np.argsort(-np.bincount(which, sizes), kind="stable")[:MAX_LISTED_TENANTS]].tolist()
    tenants = []
    for owner in largest if chosen is None else [pool.owner_of(chosen)]:
        counts = [model.hit_counts.by_owner.get(owner, Counts()) for model in models if model.hit_counts]
        total = Counts(0, sum(each.asked_tokens for each in counts), sum(each.hit_tokens for each in counts))
        own_sizes = sizes[owners == owner]
        tenants.append(
            {
                "id": name_of(pool, owner),
                "blocks": len(own_sizes),
                "bytes": int(own_sizes.sum()),
                "asked_tokens": total.asked_tokens,
                "hit_tokens": total.hit_tokens,
                "hit_rate": total.hit_rate,
            }
        )
    return {"num_tenants": int(np.count_nonzero(known)), "tenants": tenants}


def draw_tenants(pool: dict[str, Any], *, is_chosen: bool) -> Iterator[RenderableType]:
    tenants = pool["tenants"][:MAX_SHOWN_TENANTS]
    if not is_chosen and all(each["id"] in ("no salt", "unowned") for each in tenants):
        return
    if is_chosen and not (tenants[0]["blocks"] or tenants[0]["asked_tokens"]):
        yield from ("", "That tenant has no blocks and no requests in this pool.")
        return
    rows = []
    for each in tenants:
        hit_rate = "" if each["hit_rate"] is None else f"{each['hit_rate']:.1%}"
        rows.append(
            [each["id"], format_size(each["bytes"]), f"{each['blocks']:,}", f"{each['hit_tokens']:,}", hit_rate]
        )
    yield ""
    yield table(("Tenant", ">Memory", ">Blocks", ">Hit tokens", ">Hit rate"), rows)
    if 1 < len(tenants) < pool["num_tenants"]:
        yield f"These are the largest of {counted(pool['num_tenants'], 'tenant')}. --salt SALT shows any one."
