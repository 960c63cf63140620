"""What on this host can cost a pool its blocks: too little memory, logind, and permissions."""

import configparser
import os
import pwd
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ..errors import PoolError
from ..identity import Difference
from ..pool.segments import kernel
from ..pool.segments.directory import SHM_PATH, Directory
from ..pool.segments.limits import disk_filesystem_of, memory_limits, tmpfs_limit
from ..settings import Settings, format_size

FIRST_LOGIN_UID = 1000  # logind leaves the memory of system users alone.
SMALL_TMPFS_BYTES = 256 << 20

Level = Literal["ok", "note", "problem"]


class Finding(NamedTuple):
    level: Level
    check: str
    text: str
    fix: str = ""
    sides: Sequence[str] = ()  # A and B, which the differences keep apart.
    differences: Sequence[Difference] = ()


def check_memory(folder: str, growth_bytes: int) -> Iterator[Finding]:
    """Report whether the pools in a folder can grow by this much."""
    kind = disk_filesystem_of(folder)
    if kind:
        text = f"{folder} is on {kind}, so blocks are written to disk too."
        yield Finding("problem", "tmpfs", text, "Use a 'directory' on a tmpfs.")
    machine, *cgroups = memory_limits()
    limits = [("tmpfs", tmpfs_limit(folder)), ("memory", machine)]
    limits += [("cgroup", cgroup) for cgroup in cgroups]
    for check, limit in limits:
        if limit is None:
            continue
        text = f"{str(limit)[0].upper()}{str(limit)[1:]}"
        room = max(limit.room_bytes, 0)
        if growth_bytes > room:
            text += f", so caching stops {format_size(growth_bytes - room)} short of the capacity."
            yield Finding("problem", check, text, limit.fix)
        elif check == "tmpfs" and limit.total_bytes < SMALL_TMPFS_BYTES:
            yield Finding("note", check, f"{text}, which holds few blocks of a real model.", limit.fix)
        else:
            yield Finding("ok", check, f"{text}.")
    if not cgroups:
        yield Finding("ok", "cgroup", "No cgroup limits this process's memory.")


def check_kernel() -> Finding:
    if kernel.is_native:
        return Finding("ok", "kernel", kernel.describe())
    return Finding("note", "kernel", kernel.describe(), kernel.FIX)


def check_permissions(settings: Settings) -> Finding:
    directory = Directory(settings)
    try:
        directory.prepare()
    except PoolError as error:
        return Finding("problem", "permissions", str(error))
    text = f"{directory.path} ({stat.filemode(os.stat(directory.path).st_mode)})"
    if not os.access(directory.path, os.R_OK | os.W_OK | os.X_OK):
        fix = "Mount it writable, change its mode, or choose another 'directory'."
        return Finding("problem", "permissions", f"This user cannot write to {text}.", fix)
    return Finding("ok", "permissions", f"This user can write to {text}.")


def check_remove_ipc(folder: str, user_id: int, root: Path = Path("/")) -> Finding:
    if not Path(folder).resolve().is_relative_to(Path(SHM_PATH).resolve()):
        reason = f"the folder is outside {SHM_PATH}"
    elif user_id < FIRST_LOGIN_UID:
        reason = "this is a system user"
    elif not (root / "run/systemd/seats").is_dir():
        reason = "logind does not run here (a container cannot see its host's)"
    elif not _removes_ipc(root):
        reason = "RemoveIPC is off"
    elif (root / "var/lib/systemd/linger" / _user_name(user_id)).exists():
        reason = "this user lingers"
    else:
        text = "RemoveIPC is on, so logind deletes this user's pools when their last session ends."
        fix = f"Run `loginctl enable-linger`, set RemoveIPC=no in logind.conf, or use a 'directory' outside {SHM_PATH}."
        return Finding("note", "RemoveIPC", text, fix)
    return Finding("ok", "RemoveIPC", f"Logging out keeps the pool: {reason}.")


def _removes_ipc(root: Path) -> bool:
    """Return logind's RemoveIPC setting."""
    # systemd reads the first main file that exists, and then the drop-ins in the order of their names.
    # Of drop-ins with the same name, it takes the one in the earliest folder.
    folders = [root / prefix / "systemd" for prefix in ("etc", "run", "usr/local/lib", "usr/lib")]
    main_files = [folder / "logind.conf" for folder in folders]
    main = [path for path in main_files if path.exists()][:1]
    drop_ins = {}
    for folder in reversed(folders):
        for path in folder.glob("logind.conf.d/*.conf"):
            drop_ins[path.name] = path
    config = configparser.ConfigParser(strict=False, interpolation=None, allow_no_value=True)
    try:
        config.read([*main, *(drop_ins[name] for name in sorted(drop_ins))])
        return config.getboolean("Login", "RemoveIPC", fallback=True)
    except (configparser.Error, ValueError):
        return True


def _user_name(user_id: int) -> str:
    try:
        return pwd.getpwuid(user_id).pw_name
    except KeyError:
        return str(user_id)
