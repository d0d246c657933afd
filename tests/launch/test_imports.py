"""The launchers are optional."""

import importlib
import subprocess
import sys

import pytest

from harness import torchrun


def test_the_package_imports_no_framework():
    code = (
        "import sys, shardkeep.launch.preemption; from shardkeep import *\n"
        "names = {'ray', 'lightning', 'pytorch_lightning', 'transformers', 'accelerate'}\n"
        "print(names & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], env=torchrun.environment())
    assert printed.strip() == b"set()"


@pytest.mark.parametrize(("adapter", "extra"), [("ray_train", "ray"), ("lightning", "lightning")])
def test_a_missing_extra_says_how_to_install_it(monkeypatch, adapter, extra):
    packages = {extra, f"pytorch_{extra}"}  # Either of Lightning's two would do.
    for name in [*packages, *(name for name in sys.modules if name.split(".")[0] in packages)]:
        monkeypatch.setitem(sys.modules, name, None)
    for name in [name for name in sys.modules if name.startswith(f"shardkeep.launch.{adapter}")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=rf"pip install 'shardkeep\[{extra}\]'"):
        importlib.import_module(f"shardkeep.launch.{adapter}")
