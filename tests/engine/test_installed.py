"""The package as users install it: from a wheel or a git URL, far from the checkout."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.conftest import require
from tests.engine.answers import random_prompt
from tests.engine.counts import assert_served
from tests.engine.process import ROOT

PROMPT = random_prompt(128)


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def pip(*arguments):
    run(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the checkout as it is now, so that uncommitted work is tested too."""
    require(shutil.which("git"), "git is not installed")
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (("init", "--quiet"), ("add", "."), (*identity, "commit", "--message", "Snapshot")):
        run("git", *arguments, cwd=folder)
    return folder


def install(requirement, folder):
    """Makes an environment of our package and, by links, all the others here. Returns its site-packages."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    for entry in (entry for each in site.getsitepackages() for entry in Path(each).glob("*")):
        if "mooncake_conn" not in entry.name and entry.name != "__pycache__" and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)
    pip("--python", folder / "bin/python", "install", "--no-deps", "--no-warn-script-location", requirement)
    return packages


def _our_modules():
    return {name: module.__file__ for name, module in sys.modules.items() if name.startswith("mooncake_conn")}


def _uses_the_kernel():
    return sys.modules["mooncake_conn.pool.segments.kernel"].is_native


def test_an_engine_from_a_wheel_shares_with_one_from_a_git_url(start_engine, llama, pool_name, repository, tmp_path):
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
    requirements = {"wheel": next(tmp_path.glob("*.whl")), "git": f"git+file://{repository}"}
    sources = {
        path.relative_to(repository)
        for top in ("mooncake_conn", "plugins")
        for path in (repository / top).rglob("*.py")
    }
    engines = []
    for name, requirement in requirements.items():
        packages = install(requirement, tmp_path / name)
        ours = {entry.name for entry in packages.iterdir() if not entry.is_symlink() and entry.suffix != ".dist-info"}
        assert ours - {"__pycache__"} == {"mooncake_conn", "mooncake_conn_plugins"}
        assert not [
            path
            for path in sources
            if not (packages / str(path).replace("plugins/", "mooncake_conn_plugins/")).exists()
        ]
        # The rig's code is all that an engine sees of the checkout.
        (tmp_path / name / "tests").symlink_to(ROOT / "tests")
        engines.append(start_engine(llama, {"pool": pool_name}, fresh=tmp_path / name))
        modules = engines[-1].run(_our_modules)
        assert {"mooncake_conn_plugins.vllm.connector", "mooncake_conn.pool.segments._native"} <= set(modules)
        assert engines[-1].run(_uses_the_kernel)
        assert all(Path(file).is_relative_to(packages) for file in modules.values())
        assert pool_name in run(tmp_path / name / "bin/mooncake-conn", "status", "--pool", pool_name, cwd=tmp_path)

    for writer, reader, prompt in ((*engines, PROMPT), (*reversed(engines), PROMPT[::-1])):
        assert_served(reader, prompt, writer.generate(prompt), len(PROMPT) - 1)
