import contextlib
import json
import os
import pty
import signal

from mooncake_conn import Pool
from mooncake_conn.pool.index.table import Field
from tests.cli.program import BLOCK_BYTES, SLOT_BYTES, Program, fill, held_bytes


def test_the_figures_are_the_pools_own(cli, pool, pool_dir, join):
    fill(pool, "small", 3)
    fill(pool, "large", 10)
    table = join().attach().table
    table.header[Field.ASKED_TOKENS], table.header[Field.HIT_TOKENS] = 4000, 1000
    table.rows.used[table.rows.blocks().argmax()] -= 3 * 3600
    join(pid=8).close()

    (report,) = cli.json("status")["pools"]
    assert (report["capacity_bytes"], report["used_bytes"]) == (8 << 20, held_bytes(pool_dir, pool.name))
    assert (report["blocks"], report["hit_rate"], report["evictions"]) == (13, 0.25, 0)
    models = [(model["name"], model["blocks"], model["bytes"]) for model in report["models"]]
    assert models == [("large", 10, 10 * SLOT_BYTES), ("small", 3, 3 * SLOT_BYTES), ("llama", 0, 0)]
    assert [engine["pid"] for engine in report["engines"]] == [7]
    text = cli("status")
    assert (
        "0.0% over about the last 2 requests" in text
        and "13, the oldest last used 3 h ago" in text
        and "pid 7 on box" in text
    )


def test_a_crowded_pool_fits_one_screen_and_shows_the_engine_that_is_off(cli, pool, join):
    for number in range(6):
        fill(pool, f"past model {number}", 1)
    for number in range(16):
        join(port=8000 + number, problem="It is broken." if number == 15 else None)
    text = cli("status")
    assert len(text.splitlines()) <= 40 and max(map(len, text.splitlines())) <= 80
    assert all(part in text for part in ("llama", "port 8015 on box", "4 more models", "8 more engines"))
    (report,) = cli.json("status")["pools"]
    assert (len(report["models"]), len(report["engines"])) == (7, 16)
    assert {(model["block_size"], model["recent_hit_rate"]) for model in report["models"]} == {(None, None)}


def test_evictions_are_counted_in_posix_shared_memory(pool_name):
    with Pool(pool_name, 12 * BLOCK_BYTES) as pool:
        fill(pool, "old")
        fill(pool, "new")
    (report,) = Program().json("status", "--pool", pool_name)["pools"]
    assert 0 < report["evictions"] == 20 - report["blocks"]


def test_names_cannot_style_or_steer_the_terminal(cli, join):
    join(model="[/bold]:smile:\x1b[2J\nü", host=["not", "text"], started="yesterday")
    assert r"[/bold]:smile:\x1b[2J\nü" in cli("status")
    assert r"[/bold]:smile:\x1b[2J\n\xfc" in cli("doctor", env={"PYTHONIOENCODING": "ascii"})


def test_a_damaged_pool_does_not_hide_the_others(cli, pool, pool_dir):
    (pool_dir / "mckv.broken.table").touch(0o600)
    broken, good = cli.json("status")["pools"]
    assert "check --fix" in broken["error"]
    assert good["pool"] == pool.name and "error" not in good


def test_a_watch_follows_a_pool_through_its_removal(cli, pool, pool_dir):
    with cli.start("status", "--pool", pool.name, "--watch", 0.02, "--json") as process:
        try:
            reports = (json.loads(line)["pools"][0] for line in process.stdout)
            assert next(reports)["blocks"] == 0
            pool.destroy()
            assert any("error" in report for report in reports)
            with Pool(capacity="8MiB", directory=pool_dir) as again:
                fill(again, "llama")
            assert any(report.get("blocks") == 10 for report in reports)
        finally:
            process.terminate()


def test_a_watch_on_a_terminal_redraws_and_ends_on_ctrl_c(cli, pool):
    screen, terminal = pty.openpty()
    with open(screen) as lines, cli.start("status", "--watch", 0.02, stdout=terminal, env={"TERM": "xterm"}) as process:
        os.close(terminal)
        try:
            assert any("Blocks     0" in line for line in lines)
            fill(pool, "llama")
            assert any("Blocks     10" in line for line in lines)
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(OSError):  # A terminal's reader ends with EIO.
                lines.read()
            assert (process.wait(60), process.stderr.read()) == (130, "")
        finally:
            process.kill()


def test_many_pools_get_a_line_each(cli, pool_dir):
    for number in range(30):
        with Pool(f"team-{number}", "1MiB", directory=pool_dir) as pool:
            fill(pool, "llama", 1 + (number == 29))
    (pool_dir / "mckv.broken.table").touch(0o600)
    text = cli("status")
    assert len(text.splitlines()) <= 24
    assert all(part in text for part in ("team-29", "cannot be read", "31 pools"))
