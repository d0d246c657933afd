"""The command in a pipeline, and with nowhere to write."""

import os
import subprocess
import sys

import pytest

import shardkeep
from tests.support.faults import run_job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")


def run(arguments, redirection="", **streams):
    script = f'exec "$0" -m shardkeep "$@" {redirection}'
    command = ["sh", "-c", script, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=120, **streams)
    return done.returncode, done.stderr


@pytest.mark.parametrize("command", [["ls"], ["ls", "--json"], ["show"], ["ls", "--help"]])
def test_a_closed_pipe_ends_it_quietly_with_the_status_of_sigpipe(tmp_path, command):
    run_job(tmp_path, [1])
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert run([*command, tmp_path], stdout=pipe) == (141, "")


@pytest.mark.parametrize(("to", "reason"), [(">/dev/full", "No space left"), (">&-", "closed")])
def test_output_that_cannot_be_written_is_one_line_and_a_failure(tmp_path, to, reason):
    run_job(tmp_path, [1])
    status, errors = run(["ls", tmp_path], to)
    assert status == 5 and reason in errors and len(errors.splitlines()) == 1


@pytest.mark.parametrize("to", ["2>/dev/full", "2>&-"])
def test_the_status_stands_if_the_error_cannot_be_written(tmp_path, to):
    assert run(["ls", tmp_path / "absent"], to)[0] == 3


def test_text_that_the_terminal_cannot_encode_is_escaped(tmp_path):
    shardkeep.save({"größe": 1}, tmp_path / "root")
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert run(["show", tmp_path / "root"], f">{tmp_path}/out", env=ascii_only) == (0, "")
    assert r"gr\xf6\xdfe" in (tmp_path / "out").read_text("ascii")
    status, errors = run(["ls", tmp_path / "größe"], env=ascii_only)
    assert status == 3 and r"gr\xf6\xdfe" in errors
