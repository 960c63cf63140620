"""docs/format.md is enough to read a pool, and a stored pool keeps opening."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mooncake_conn import Pool
from mooncake_conn.pool.index.table import ROW, Field
from mooncake_conn.pool.segments import kernel
from mooncake_conn.settings import Settings

from . import support
from .support import FACTS, chain, content, put

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs/format.md").read_text()


def python_in(text):
    return re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]


def test_another_program_reads_blocks_with_the_manuals_code_alone(pool_name):
    hashes = [chain("a", 1)[0], bytes(range(16)), chain("damaged", 1)[0], bytes(32)]
    with Pool(pool_name, "1MiB") as pool:
        put(pool, hashes[:3], 100)
        support.overwrite(support.path_of(pool, hashes[2]), 130, b"garbage")
    program = f"{python_in(MANUAL)}\nprint([read_block({pool_name!r}, {FACTS!r}, each) for each in {hashes!r}])"
    assert "mooncake" not in program
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == f"{[content(hashes[0], 100), content(hashes[1], 100), None, None]}\n"


def test_the_manual_gives_the_tables_offsets():
    documented = {
        name: int(offset) for offset, name in re.findall(r"^\| (\d+) \| `([a-z_]+)` \|", MANUAL, re.MULTILINE)
    }
    header = {field.name.lower(): 8 * field for field in Field}
    assert documented == header | {name: offset for name, (_, offset) in ROW.fields.items()}
    assert f"a row of {ROW.itemsize} bytes" in MANUAL


def test_the_api_manuals_example_runs(pool_name):
    scope = {}
    exec(python_in((ROOT / "docs/python-api.md").read_text()).replace('"demo"', repr(pool_name)), scope)
    assert scope["out"] == [b"first", b"second"]


@pytest.mark.parametrize("name", ["vllm@.service", "compose.yaml"])
def test_a_deployment_examples_settings_are_valid(name):
    config = json.loads(re.search(r"'(\{.*\})'", (ROOT / "examples/deployment" / name).read_text())[1])
    assert config["kv_connector"] == "MooncakeShmConnector"
    assert Settings.parse(config["kv_connector_extra_config"]).capacity == 32 << 30


def test_the_dockerfiles_last_step_fails_without_the_kernel():
    (check,) = re.findall(
        r'^RUN python3 -c "(.*)"$', (ROOT / "examples/deployment/Dockerfile").read_text(), re.MULTILINE
    )
    if kernel.is_native:
        exec(check)
    else:
        with pytest.raises(AssertionError, match="compiler"):
            exec(check)
