"""Handlers for other libraries' types are plugins, which `state/` does not name."""

import pathlib
import re
import subprocess
import sys

import shardkeep


def test_state_names_no_library_that_has_an_integration():
    package = pathlib.Path(shardkeep.__file__).parent
    names = [it.stem for it in package.glob("launch/_core/integrations/[a-z]*.py")]
    assert "accelerate" in names
    for file in package.glob("state/**/*.py"):
        pattern = rf"(?<![a-z])({'|'.join(names)})"  # An array is not Ray's.
        assert not re.search(pattern, file.read_text(), re.IGNORECASE), file


def test_an_integration_is_imported_only_when_one_of_its_types_is_met():
    script = """if True:
        import sys
        from shardkeep.state import handlers

        def loaded():
            return [it.rpartition(".")[2] for it in sys.modules if "_core.integrations." in it]

        assert handlers.of(object()) is handlers.DEFAULT and not loaded()
        base = type("DictConfig", (), {"__module__": "omegaconf.dictconfig"})
        assert handlers.of(type("Mine", (base,), {})()).to_plain
        assert loaded() == ["omegaconf"]
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
