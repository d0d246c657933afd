"""The package works when it is installed, away from the checkout."""

import os
import re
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


def install(tmp_path, origin):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(REPOSITORY / "shardkeep", source / "shardkeep")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, source)
    run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, origin(source))
    shutil.rmtree(source)
    return site


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    return install(tmp_path_factory.mktemp("wheel"), wheel)


@pytest.fixture
def from_git(tmp_path):
    return install(tmp_path, git_url)


@pytest.mark.parametrize("origin", ["from_wheel", "from_git"])
def test_an_installed_copy_saves_and_exports(request, tmp_path, origin):
    site = request.getfixturevalue(origin)
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    run(sys.executable, "-c", SCRIPT, site, **away)
    run(site / "bin/shardkeep", "export", "best", "best.pt", **away)
    assert torch.load(tmp_path / "best.pt")["weights"].tolist() == [0, 1, 2, 3, 4]
    assert (site / "shardkeep/py.typed").exists()


TOO_OLD = """
import importlib, sys, types, shardkeep.launch._core.integrations.ray as ray_data

def refusal(library, version, action):
    sys.modules[library] = module = types.ModuleType(library)
    module.__version__, module.Trainer = version, object
    try:
        action()
    except ImportError as error:
        print(error)

refusal("ray", "2.40.0", lambda: importlib.import_module("shardkeep.launch.ray_train"))
refusal("ray", "2.60.1", lambda: ray_data._track(None))
refusal("pytorch_lightning", "1.9.5", lambda: importlib.import_module("shardkeep.launch.lightning"))
refusal("transformers", "4.57.6", lambda: importlib.import_module("shardkeep.launch.huggingface"))
"""


def test_a_library_that_is_too_old_gets_an_error_with_the_floor_of_its_extra(from_wheel, tmp_path):
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(from_wheel)}, "text": True}
    lines = subprocess.check_output([sys.executable, "-c", TOO_OLD], **away).splitlines()
    listed = (REPOSITORY / "pyproject.toml").read_text()
    cases = [("ray", "2.40.0"), ("ray-data", "2.60.1"), ("lightning", "1.9.5")]
    cases.append(("huggingface", "4.57.6"))
    for line, (extra, version) in zip(lines, cases, strict=True):
        floor = re.search(rf"^{extra} = .*?(>=[0-9.]+)", listed, re.MULTILINE)[1]
        assert f"{floor} here, but {version} is installed" in line
