"""Merges the parameter lists of pipeline stages into the order of the whole model.

A stock optimizer's state dict numbers its parameters, so a wrong order would put one layer's
moments on another. The order follows from three facts, and is unknown if they leave it open:

- Each stage lists its own parameters in order.
- A stage that sets other stages' layers to None still has all their names, in order.
- With one stage on each rank, layers whose names differ only in a number are in the order of the
  ranks, if the numbers agree with it. For other names, a rank may have held layers from far apart.
"""

from __future__ import annotations

import graphlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

Name = tuple[str, ...]
"""A parameter's path, split into the names of its modules."""
Siblings = Mapping[Name, Iterable[Sequence[str]]]
"""By a module's path: the names of its children in order, as each stage has recorded them."""


def split(path: object) -> Name:
    return tuple(filter(None, re.split("[./]", str(path))))


def merge(
    stages: Sequence[Sequence[Name]], siblings: Siblings, *, are_in_order: bool, parent: Name = ()
) -> list[Name] | None:
    """The names in the model's order, each once; or None if that order is unknown.

    Args:
        stages: Each stage's names. They all lie below `parent`.
        are_in_order: Whether `stages` is known to be in the pipeline's order.
    """
    if all(names == stages[0] for names in stages):
        return list(stages[0])
    below: dict[str, dict[int, list[Name]]] = defaultdict(lambda: defaultdict(list))
    sequences: list[Sequence[str]] = []
    for stage, names in enumerate(stages):
        children = [name[len(parent)] if len(name) > len(parent) else "" for name in names]
        sequences.append([child for child, _ in itertools.groupby(children)])
        for child, name in zip(children, names, strict=True):
            below[child][stage].append(name)
    if "" in below:  # One parameter's path is the beginning of another's.
        return None
    sequences += ([it for it in names if it in below] for names in siblings.get(parent, ()))
    order = _total_order(list(below), sequences, breaks_ties=are_in_order)
    if order is None:
        return None
    merged = []
    for child in order:
        lists = list(below[child].values())
        inner = merge(lists, siblings, are_in_order=are_in_order, parent=(*parent, child))
        if inner is None:
            return None
        merged += inner
    return merged


def _total_order(
    names: list[str], sequences: list[Sequence[str]], *, breaks_ties: bool
) -> list[str] | None:
    """The one order that agrees with all the sequences. Numbered ties may go by that of `names`."""
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter(dict.fromkeys(names, ()))
    for sequence in sequences:
        for earlier, later in itertools.pairwise(sequence):
            sorter.add(later, earlier)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return None
    position = {name: number for number, name in enumerate(names)}
    order: list[str] = []
    ready: list[str] = []
    had_tie = False
    while ready := sorted([*ready, *sorter.get_ready()], key=position.__getitem__):
        if len(set(map(_without_numbers, ready))) > 1:
            return None
        had_tie |= len(ready) > 1
        order.append(ready.pop(0))
        sorter.done(order[-1])
    return None if had_tie and (not breaks_ties or _counts_backwards(order)) else order


def _without_numbers(name: str) -> str:
    return re.sub("[0-9]+", "0", name)


def _counts_backwards(names: list[str]) -> bool:
    """Whether, say, layer 2 comes before layer 1. Then a rank held layers that are not adjacent."""
    numbers: dict[str, list[list[int]]] = defaultdict(list)
    for name in names:
        numbers[_without_numbers(name)].append([int(n) for n in re.findall("[0-9]+", name)])
    return any(found != sorted(found) for found in numbers.values())
