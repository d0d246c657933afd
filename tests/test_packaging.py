"""The package works when it is installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow
REPOSITORY = Path(__file__).parents[1]
SCRIPT = """
import sys, torch, shardkeep

assert shardkeep.__file__.startswith(sys.argv[1]), shardkeep.__file__
shardkeep.save({"weights": torch.arange(5)}, "best")
"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def wheel(source):
    run(sys.executable, "-m", "build", "--outdir", source / "dist", source)
    return next((source / "dist").glob("*.whl"))


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Copy"]):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("origin", [wheel, git_url])
def test_an_installed_copy_saves_and_exports(tmp_path, origin):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(REPOSITORY / "shardkeep", source / "shardkeep")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, source)
    run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, origin(source))
    shutil.rmtree(source)
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    run(sys.executable, "-c", SCRIPT, site, **away)
    run(site / "bin/shardkeep", "export", "best", "best.pt", **away)
    assert torch.load(tmp_path / "best.pt")["weights"].tolist() == [0, 1, 2, 3, 4]
    assert (site / "shardkeep/py.typed").exists()
