"""`selftest`: checks the copies between a GPU and a pool. They need torch, so the test itself is among the plugins."""

import importlib
import secrets
from argparse import Namespace
from dataclasses import replace
from typing import Any

from ..pool.admin import maintenance
from ..pool.segments.directory import SHM_PATH, Directory
from ..pool.segments.limits import tightest_limit
from ..settings import Settings, format_size
from .output import CommandError, conclude, console, say, table

TEST_MODULE = "mooncake_conn_plugins.common.selftest"


def selftest(options: Namespace, settings: Settings) -> int:
    try:
        test = importlib.import_module(TEST_MODULE)
    except ImportError as error:
        raise CommandError(f"selftest needs torch ({error}). Run it in the environment of your engine.") from None
    device = test.find_device(options.device)
    _check_room(settings, test.pool_bytes(device))
    settings = replace(settings, pool=f"selftest-{secrets.token_hex(4)}")
    try:
        report = test.run(device, settings)
    finally:
        maintenance.remove(Directory(settings))
    if device.type == "cpu":
        report["note"] = "This ran on CPU tensors, so it proves nothing of a GPU."
    if not options.json:
        _show_figures(report)
    conclude(options.json, report, _conclusion(report), report.get("note", ""))
    return 0 if report["ok"] else 1


def _check_room(settings: Settings, num_bytes: int) -> None:
    limit = tightest_limit(settings.directory or SHM_PATH)
    if limit.room_bytes < num_bytes:
        needed = format_size(num_bytes + limit.spared_bytes)
        raise CommandError(
            f"selftest needs {needed} for its pool, and {limit}. Make room, or give another --directory."
        )


def _show_figures(report: dict[str, Any]) -> None:
    say(f"{report['device']}: {report['device_name']}, torch {report['torch']}")
    headings = ["KV of", ">Block", ">Load", ">Of a pinned copy", ">Save", ">Of a pinned copy", ">Compute slowed by"]
    rows = [
        [
            shape["name"],
            format_size(shape["block_bytes"]),
            f"{shape['load_bytes_per_second'] / 1e9:.1f} GB/s",
            f"{shape['load_ratio']:.2f}",
            f"{shape['save_bytes_per_second'] / 1e9:.1f} GB/s",
            f"{shape['save_ratio']:.2f}",
            f"{shape['slowdown']:.1%}",
        ]
        for shape in report["shapes"]
    ]
    console.print(table(headings, rows))
    say(f"Memory: {format_size(report['device_bytes'])} on the device, {format_size(report['pinned_bytes'])} pinned.")


def _conclusion(report: dict[str, Any]) -> str:
    if report["ok"]:
        return "Passed: every byte arrived, and no save was lost."
    if report["wrong_blocks"]:
        return f"FAILED: {report['wrong_blocks']} blocks had wrong bytes. Do not use the cache here, and report this."
    if report["lost_saves"] or report["failed_loads"]:
        reasons = sorted({reason for shape in report["shapes"] for reason in shape["reasons"]})
        return (
            f"FAILED: {report['lost_saves']} blocks were not saved, and {report['failed_loads']} were not loaded "
            f"({', '.join(reasons) or 'the pool cannot be used'}). `mooncake-conn doctor` checks the machine."
        )
    return "FAILED: the copies took more of the device's memory than they may. Please report this."
