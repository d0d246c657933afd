"""When no name of a module is in a checkpoint, finds the `rename=` or `only=` that would fit."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from shardkeep.common.schema import Shape
from shardkeep.errors import some
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.subclasses.saved import shape_at

_SAMPLES = 32
_SEPARATOR = re.compile("[./]")


def _tensors(tree: ManifestTree, index: int, prefix: str) -> Iterator[tuple[str, Shape]]:
    for key, at in tree.children(index).items():
        if tree.is_tensor(at):
            yield f"{prefix}{key!s}", shape_at(tree, at)
        else:
            yield from _tensors(tree, at, f"{prefix}{key!s}/")


def _prefix_pairs(saved: str, live: str) -> Iterator[tuple[str, str]]:
    """The pairs of prefixes that remain when a common suffix of whole names is taken off both."""
    for length in (n for n in range(len(live), 0, -1) if saved.endswith(live[-n:])):
        one, two = saved[:-length], live[:-length]
        if all(not it or _SEPARATOR.match(it[-1]) for it in (one, two)):
            yield one, two


def hint(tree: ManifestTree, live: dict[str, Shape], whole: str) -> tuple[str, bool]:
    """A message that shows names from both sides, and whether it ends in an option that fits.

    `live` has the shape at each live path. `whole` is those paths' common prefix if the module is
    the state's only entry, in which case `only=` would do too.
    """
    saved = dict(_tensors(tree, 0, ""))
    by_end: dict[tuple[str, Shape], list[str]] = {}
    for path, shape in saved.items():
        by_end.setdefault((_SEPARATOR.split(path)[-1], shape), []).append(path)
    samples = list(live.items())[:: max(1, len(live) // _SAMPLES)]
    votes = Counter(
        rule
        for path, shape in samples
        for other in by_end.get((_SEPARATOR.split(path)[-1], shape), ())
        for rule in _prefix_pairs(other, path)
    )
    sides = f"The checkpoint has names such as {some(saved, 3)}; the state has {some(live, 3)}."
    (old, new), count = votes.most_common(1)[0] if votes else (("", ""), 0)
    if old == new or 2 * count <= len(samples):
        return sides, False
    if old and new == whole:
        return f'{sides} Pass rename={{"{old}": "{new}"}}, or to `restore` only="{old[:-1]}".', True
    return f'{sides} Pass rename={{"{old}": "{new}"}}.', True
