"""Whose a request is, and for how long it asks its blocks to be kept."""

import math
from typing import NamedTuple

from ..errors import FaultLog, printable
from ..pool.eviction.shares import MAX_RETAIN_SECONDS
from ..pool.segments.stamp import NO_SALT, tenant_of

RETAIN_PARAMETER = "retain_seconds"


class Tenancy(NamedTuple):
    tenant: bytes = NO_SALT
    retain_seconds: int | None = None


DEFAULT_TENANCY = Tenancy()


def read_tenancy(salt: str | None, retain_seconds: object, faults: FaultLog) -> Tenancy:
    """Read what a client has sent. A wrong time is ignored with a warning, since the cache never fails a request."""
    tenant = tenant_of(salt)
    if retain_seconds is None:
        return Tenancy(tenant)
    if isinstance(retain_seconds, bool) or not isinstance(retain_seconds, int | float) or not retain_seconds >= 0:
        shown = printable(repr(retain_seconds), limit=80)
        faults.warn(RETAIN_PARAMETER, f"A request's {RETAIN_PARAMETER} of {shown} is ignored. Use a number from 0.")
        return Tenancy(tenant)
    if retain_seconds > MAX_RETAIN_SECONDS:
        faults.warn(
            "long retention",
            f"A request's blocks are retained for {MAX_RETAIN_SECONDS} s, which is the most and less than it asked "
            "for. Send it again before then.",
        )
    return Tenancy(tenant, math.ceil(min(retain_seconds, MAX_RETAIN_SECONDS)))
