"""What the command does to a tier. Each call runs in a process of its own, which can be ended if it hangs."""

import contextlib
import os
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ..errors import SettingError
from ..identity import Fixes
from ..settings import Settings, TierUrl
from .base import Context, describe, find_kind, make_tier
from .mover.ipc import join_parent, start_child
from .sweep import sweep


class Result(NamedTuple):
    is_ok: bool
    message: str = ""  # Why it failed, in one line with no secrets.
    num_blocks: int = 0  # Deleted by `clear`.
    is_url_wrong: bool = False  # Nothing was contacted.
    num_unowned: int = 0  # Left by `clear` for one tenant.


class _Request(NamedTuple):
    action: str  # probe or clear.
    facts: Mapping[str, object] | None = None
    fixes: Fixes | None = None
    prefix: str = ""  # Of the keys to delete.
    tenant: bytes | None = None


def probe(
    url: TierUrl,
    settings: Settings,
    facts: Mapping[str, object] | None = None,
    timeout: float = 15.0,
    fixes: Fixes | None = None,
) -> Result:
    """Connect to a tier. With an engine's facts, a peer also compares identities."""
    return _run(url, settings, _Request("probe", facts, fixes), timeout)


def clear(
    url: TierUrl, settings: Settings, model: bytes = b"", tenant: bytes | None = None, timeout: float = 3600.0
) -> Result:
    """Delete a tier's blocks, or those of one model or one tenant."""
    return _run(url, settings, _Request("clear", prefix=model.hex(), tenant=tenant), timeout)


def is_read_only(url: TierUrl) -> bool:
    with contextlib.suppress(ValueError, ImportError):  # `clear` says what is wrong with it.
        return not find_kind(url.scheme).is_writable
    return False


def _run(url: TierUrl, settings: Settings, request: _Request, timeout: float) -> Result:
    process, channel = start_child(f"{__package__}.admin", replace(settings, tiers=(url,), listen=None))
    try:
        channel.send(*request)
        reply = channel.receive(timeout)
        if reply is None:
            return Result(False, f"it did not answer in {timeout:g} s")
        return Result(*reply)
    except (EOFError, OSError):
        return Result(False, "its client crashed")
    finally:
        channel.close()
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # A hung mount can keep it from dying.
            process.wait(1)


def _perform(settings: Settings, request: _Request) -> Result:
    context = Context(settings.group, request.facts, may_create=False, fixes=request.fixes or {})
    tier = make_tier(settings.tiers[0], context)
    if request.action == "probe":
        tier.connect()
        return Result(True)
    if not tier.is_writable:
        return Result(False, "it is read-only, so clear it on its own host")
    tier.connect()
    if request.tenant is None:
        return Result(True, num_blocks=tier.clear(request.prefix))
    swept = sweep(tier, lambda stamp: stamp.tenant == request.tenant)
    return Result(True, num_blocks=swept.num_removed, num_unowned=swept.num_unowned)


def main() -> None:
    channel, settings = join_parent()
    try:
        result = _perform(settings, _Request(*channel.receive()))
    except Exception as error:
        refusal = f"The mooncake-conn tier {settings.tiers[0].label} cannot be used: "  # The caller names the tier.
        message = describe(error).removeprefix(refusal) or type(error).__name__
        result = Result(False, message, is_url_wrong=isinstance(error, SettingError))
    channel.send(*result)
    os._exit(0)


if __name__ == "__main__":
    main()
