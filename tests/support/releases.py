"""Earlier releases of the package, taken from git history and loaded beside the current one."""

import contextlib
import functools
import importlib
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

FIRST = "fb7fed16bd01c7becab7be1749e666b941b8c201"
"""The commit of the first release, which wrote format 1."""


def _take_out_modules():
    return {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] == "shardkeep"}


@functools.cache
def load(commit):
    """That commit's `shardkeep`. Raises CalledProcessError in a copy that has no history."""
    command = ["git", "archive", commit, "shardkeep"]
    archive = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, check=True
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        undo.callback(sys.modules.update, _take_out_modules())
        undo.callback(_take_out_modules)
        sys.path.insert(0, folder)
        undo.callback(sys.path.remove, folder)
        package = importlib.import_module("shardkeep")
        assert package.__file__.startswith(folder)
        vars(package).update({name: getattr(package, name) for name in package.__all__})
        return package
