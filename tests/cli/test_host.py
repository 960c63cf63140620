import pytest

from mooncake_conn.cli import host
from mooncake_conn.pool.segments.limits import Limit

USER = 54_321
CONFIG, OFF, ON = "etc/systemd/logind.conf", "[Login]\nRemoveIPC=no\n", "[Login]\nRemoveIPC=yes\n"


@pytest.mark.parametrize(
    ("files", "level"),
    [
        ({}, "note"),
        ({CONFIG: "[Login]\n#RemoveIPC=no\n"}, "note"),
        ({CONFIG: OFF}, "ok"),
        ({CONFIG: OFF, "usr/lib/systemd/logind.conf.d/10.conf": ON}, "note"),
        ({"etc/systemd/logind.conf.d/10.conf": OFF, "usr/lib/systemd/logind.conf.d/10.conf": ON}, "ok"),
        ({f"var/lib/systemd/linger/{USER}": ""}, "ok"),
    ],
)
def test_remove_ipc_follows_loginds_files(tmp_path, files, level):
    for name, text in (files | {"run/systemd/seats/seat0": ""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.check_remove_ipc("/dev/shm/kv", USER, tmp_path).level == level
    assert host.check_remove_ipc("/mnt/kv", USER, tmp_path).level == "ok"
    assert host.check_remove_ipc("/dev/shm", 0, tmp_path).level == "ok"


def test_dockers_small_tmpfs_and_a_tight_cgroup_are_reported(monkeypatch, pool_dir):
    limits = [Limit("memory", 64 << 30, 60 << 30, 0, ""), Limit("cgroup", 1 << 30, 24 << 20, 0, "Raise it.")]
    monkeypatch.setattr(host, "memory_limits", lambda: limits)
    monkeypatch.setattr(host, "tmpfs_limit", lambda path: Limit(path, 64 << 20, 64 << 20, 0, "Use --shm-size."))
    tmpfs, memory, cgroup = host.check_memory(str(pool_dir), 32 << 20)
    assert (tmpfs.level, tmpfs.fix, memory.level) == ("note", "Use --shm-size.", "ok")
    assert cgroup.level == "problem" and "8 MiB short" in cgroup.text
