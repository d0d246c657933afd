"""Checks an optional library against its extra in `pyproject.toml`, the one place with floors.

pip checks that too, but only if the library was installed through the extra.
"""

from __future__ import annotations

import functools
import importlib
import importlib.metadata


def require(extra: str, name: str, *, listed_as: str | None = None) -> None:
    """Import a library, or raise an `ImportError` that says which releases work.

    `listed_as` is the package that the extra names, if the library is another with its versions.
    """
    try:
        version = importlib.import_module(name).__version__
    except ModuleNotFoundError as error:
        raise ImportError(
            f"Shardkeep needs {name} here: pip install 'shardkeep[{extra}]'"
        ) from error
    if wanted := _unmet(extra, listed_as or name, version):
        raise ImportError(
            f"Shardkeep needs {name}{wanted} here, but {version} is installed: "
            f"pip install '{name}{wanted}'"
        )


@functools.cache
def _unmet(extra: str, package: str, version: str) -> str | None:
    from packaging.requirements import Requirement  # Each of the libraries depends on it.

    # A copy that runs without being installed has no metadata, and so checks nothing.
    installed = next(iter(importlib.metadata.distributions(name="shardkeep")), None)
    for it in map(Requirement, (installed and installed.requires) or ()):
        applies = it.name == package and it.marker and it.marker.evaluate({"extra": extra})
        if applies and not it.specifier.contains(version, prereleases=True):
            return str(it.specifier)
    return None
