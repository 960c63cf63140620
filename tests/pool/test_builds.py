"""The ways to build the kernel: from a source distribution, without a compiler, and with the sanitizers.

tests/engine/test_installed.py runs engines from a wheel and a git URL.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import require

pytestmark = pytest.mark.parametrize("either_kernel", ["native"], indirect=True)

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def run(*command, cwd, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("MOONCAKE_", "PYTEST_"))}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in ("mooncake_conn", "plugins"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run(sys.executable, "-c", "from setuptools.build_meta import build_sdist; build_sdist('dist')", cwd=folder)
    return next(folder.glob("dist/*.tar.gz"))


def install(sdist, folder, **variables):
    """Install into a folder. A Python that starts there imports this copy."""
    options = ("--no-deps", "--no-cache-dir", "--no-compile", "--target", folder)
    run(*PIP, "install", *options, sdist, cwd=sdist.parent, **variables)


def finding_of_doctor(folder, pool_dir):
    report = run(sys.executable, "-m", "mooncake_conn", "doctor", "--json", "--directory", pool_dir, cwd=folder)
    (finding,) = (each for each in json.loads(report)["findings"] if each["check"] == "kernel")
    return finding


def test_without_a_compiler_the_install_works_and_says_that_it_is_slower(sdist, tmp_path, pool_dir):
    install(sdist, tmp_path, CC=str(tmp_path / "no-compiler"))
    finding = finding_of_doctor(tmp_path, pool_dir)
    assert finding["level"] == "note" and "in Python" in finding["text"] and "C compiler" in finding["fix"]
    example = run(sys.executable, ROOT / "examples/python_api.py", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert "equal bytes: True True" in example


def test_the_kernel_builds_without_a_warning_and_passes_under_the_sanitizers(sdist, tmp_path, pool_dir):
    runtime = run("gcc", "-print-file-name=libasan.so", cwd=tmp_path).strip()
    require(os.path.isabs(runtime), "gcc has no AddressSanitizer")
    install(sdist, tmp_path, CC="gcc", CFLAGS=SANITIZERS, LDFLAGS=SANITIZERS, MOONCAKE_CONN_STRICT_BUILD="1")
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    # Python frees little at its exit, and its own allocator would hide small overruns.
    sanitized = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    check = "from mooncake_conn.pool.segments import kernel; print(kernel.native.__file__)"
    assert Path(run(sys.executable, "-c", check, cwd=tmp_path, **sanitized).strip()).is_relative_to(tmp_path)
    # The sanitizer's own allocator can hang in a child that was forked beside threads.
    options = ("-q", "-p", "no:cacheprovider", "-c", os.devnull, "--rootdir", tmp_path, "-k", "not forked")
    pytest_command = (sys.executable, "-m", "pytest", *options, "tests/pool/test_kernel.py")
    report = run(*pytest_command, cwd=tmp_path, CI="true", **sanitized)
    assert " passed" in report


def test_a_build_that_is_older_than_its_sources_is_not_used(tmp_path, pool_dir):
    shutil.copytree(ROOT / "mooncake_conn", tmp_path / "mooncake_conn")
    assert finding_of_doctor(tmp_path, pool_dir)["level"] == "ok"
    with open(tmp_path / "mooncake_conn/pool/segments/native/kernel.h", "a") as header:
        header.write("void newer_function(void);\n")
    finding = finding_of_doctor(tmp_path, pool_dir)
    assert finding["level"] == "note" and "another version's sources" in finding["text"] and "again" in finding["fix"]
    example = run(sys.executable, ROOT / "examples/python_api.py", cwd=tmp_path, PYTHONPATH=str(tmp_path))
    assert "equal bytes: True True" in example
