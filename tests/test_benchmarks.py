"""The benchmarks run, and the figures that they derive rather than time are computed correctly."""

import subprocess
import sys

import pytest

from harness import torchrun


def output_of(*arguments):
    command = [sys.executable, *arguments]
    options = {"cwd": torchrun.REPOSITORY, "env": torchrun.environment()}
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_examples_of_lost_steps_hold():
    script = "import doctest, benchmarks.lost_steps as it; print(*doctest.testmod(it))"
    assert output_of("-c", script) == "0 3\n"  # The numbers of failed and of tried examples.


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
def test_a_section_runs_and_prints_its_table(tmp_path):
    options = "--only=small_fsdp2", "--rounds=1", f"--folder={tmp_path}"
    output = output_of("-m", "benchmarks", *options)
    assert "| Shardkeep |" in output and "| Small live FSDP2: pause" in output


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
def test_simulated_ranks_get_through_the_real_rounds(tmp_path):
    call = f"scale.ranks(pathlib.Path({str(tmp_path)!r}), 1, (16, 24), ['HSDP'])"
    output = output_of("-c", f"import pathlib; from benchmarks import scale; {call}")
    assert "| HSDP | Resume |" in output and "| HSDP | Fast save |" in output
