import subprocess
import sys
from pathlib import Path


def test_a_short_stress_run_passes():
    command = [sys.executable, "-m", "tests.stress", "--signals", "30", "--reads", "1000", "--blocks", "0"]
    command += ["--requests", "0"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "no wrong block" in result.stdout and "no leak" in result.stdout
