"""A short run of the chaos trial."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.skipif(sys.platform != "linux", reason="forks ranks from a process that has torch")
def test_the_chaos_trial_finds_no_fault_in_us_and_does_in_the_others():
    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.chaos", "--trials=3", "--s3=1", "--others=1"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    lines = (line.split("|")[1:-1] for line in result.stdout.splitlines() if line.startswith("| "))
    rows = {name.strip(): [cell.strip() for cell in cells] for name, *cells in lines}
    assert all("exact" in rows[name][0] for name in ("kill", "two jobs", "zombie"))
    assert rows["flipped bit"][0] == rows["truncation"][0] == "3 fell back"
    assert rows["rollback"] == ["3 fell back", "", "", ""]
    assert rows["truncation"][1:] == ["1 unreadable"] * 3
