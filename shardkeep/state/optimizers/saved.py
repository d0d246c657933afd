"""Reads a stored optimizer into groups and state by name, and builds torch's numbered form."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from shardkeep.common.records import unpack
from shardkeep.common.schema import CONTAINER, Key, Shape
from shardkeep.errors import CheckpointError, CorruptCheckpointError, StateMismatchError, some
from shardkeep.state import problems
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.optimizers import named_forms, stage_order
from shardkeep.state.values import containers
from shardkeep.state.values.decoding import Decoder

LAYERS = "._layers"
"""The key of an extra item in a stored group, which has what is known of the layers' order."""


class Parameter(NamedTuple):
    """One parameter as a saved group lists it."""

    key: Key
    """Its key in the stored state: a name, or a position."""
    shape: Shape | None = None
    dtype: str | None = None
    label: str | None = None
    """Its entry in the group's `param_names`, if there are any."""
    stored_key: Key | None = None
    """The key that it had before `rename=`, if that was another."""


@dataclasses.dataclass
class Group:
    """A saved parameter group, and the ranks that had it."""

    parameters: list[Parameter]
    options: dict[str, Any]
    position: int
    """Its index among the groups of its optimizer."""
    number: int
    """Its index among the groups of all the stages on its ranks."""
    holders: int
    is_of_several_stages: bool = False
    """Whether its ranks each had more than one pipeline stage."""
    siblings: Sequence[tuple[str, Sequence[str]]] = ()
    """For modules with layers set to None: their path, and the names of all their children."""
    kind: str | None = None
    """The kind of its optimizer, if that was stored."""
    stored_path: str | None = None
    """In our form, the path of its entry, which messages may print."""
    is_ordered: bool = True
    """False if `merged` has joined it from several stages, whose order is unknown."""


class SavedOptimizer(NamedTuple):
    groups: list[Group]
    state: dict[Key, int]
    rest: dict[Key, int]
    """The entries of its state dict other than `state` and `param_groups`."""
    is_ours: bool
    is_flat: bool = False
    """Whether it was flattened, and so has no groups. Equal settings then make a group."""

    def shared(self) -> dict[str, int]:
        """In torch's numbered form, the state of no parameter, such as a global step count."""
        if self.is_ours or any(type(p.key) is str for g in self.groups for p in g.parameters):
            return {}
        return {k: at for k, at in self.state.items() if type(k) is str and not k.isdigit()}


def same_options(a: dict[str, Any], b: dict[str, Any]) -> bool:
    return a is b or _comparable(a) == _comparable(b)


def _comparable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _comparable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    return repr(value.tolist() if hasattr(value, "tolist") else value)


def _read_flat(tree: ManifestTree, index: int, decoder: Decoder) -> SavedOptimizer:
    groups: dict[Hashable, Group] = {}
    for name, entries in named_forms.flat_settings(tree.children(index)).items():
        options = {
            option: tree.read_now(entries[option], decoder)
            for option in sorted(entries.keys() - {"param_names"})
        }
        new = Group([], options, len(groups), len(groups), tree.entries[index].holders)
        groups.setdefault(_comparable(options), new).parameters.append(Parameter(name))
    state = named_forms.nest_flat_state(tree, index)
    return SavedOptimizer(list(groups.values()), state, {}, is_ours=False, is_flat=True)


def read(tree: ManifestTree, index: int, decoder: Decoder) -> SavedOptimizer | None:
    """Read an optimizer in our form, torch's stock form, or one of the `named_forms`.

    Returns None if the entry is none of these.
    """
    if named_forms.is_flat(tree.children(index)):
        return _renamed(_read_flat(tree, index, decoder), tree)
    return (found := _read(tree, index, decoder)) and _renamed(found, tree)


def _renamed(saved: SavedOptimizer, tree: ManifestTree) -> SavedOptimizer:
    """Apply `rename=` to the parameters' names, so that the state follows its parameter."""

    def new(name: Any) -> Any:
        is_name = isinstance(name, str)
        return tree.source.parameter_name(name, is_path=saved.is_ours) if is_name else name

    state = {new(key): index for key, index in saved.state.items()}
    for group in saved.groups:
        listed, group.parameters = group.parameters, []
        for it in listed:
            label = it.label and tree.source.parameter_name(it.label, is_path=False)
            if (key := new(it.key)) is None or (it.label and label is None and type(key) is int):
                state.pop(key, None)
            elif (key, label) == (it.key, it.label):
                group.parameters.append(it)
            else:
                group.parameters.append(
                    it._replace(key=key, label=label or it.label, stored_key=it.key)
                )
    return saved._replace(state=state)


def _read(tree: ManifestTree, index: int, decoder: Decoder) -> SavedOptimizer | None:
    entry, rest = tree.entries[index], tree.children(index)
    is_ours = entry.type == containers.OPTIMIZER
    try:
        state, listed = rest.pop("state", None), rest.pop("param_groups")
        if is_ours:
            groups = [
                _group(tree.read_now(child, decoder), str(key).split("-", 3), tree, child)
                for key, child in tree.children(listed).items()
            ]
        else:
            groups = [
                _group(g, (i, i), tree, index) for i, g in enumerate(tree.read_now(listed, decoder))
            ]
        if (
            state is not None
            and tree.entries[state].kind != CONTAINER
            and tree.value(state, decoder)
        ):
            return None
    except (CheckpointError, OSError, RecursionError):
        raise
    except problems.MALFORMED as error:
        if is_ours:
            raise CorruptCheckpointError(f"{tree.path(index)} is damaged: {error!r}") from error
        return None
    return SavedOptimizer(groups, {} if state is None else tree.children(state), rest, is_ours)


def _group(options: dict[str, Any], fields: Any, tree: ManifestTree, index: int) -> Group:
    """`fields` has its position and number, and in our form then a hash and perhaps its kind."""
    listed = options.pop("params")
    if isinstance(listed, bytes):
        parameters = [Parameter(key, tuple(shape), dtype) for key, shape, dtype in unpack(listed)]
    else:
        parameters = [Parameter(key) for key in listed]
    if not all(type(parameter.key) in (str, int) for parameter in parameters):
        raise TypeError("a parameter's name is neither a str nor an int")
    if labels := options.pop("param_names", None):
        parameters = [p._replace(label=label) for p, label in zip(parameters, labels, strict=True)]
    position, number = map(int, fields[:2])
    has_stages, siblings = unpack(options.pop(LAYERS)) if LAYERS in options else (False, ())
    return Group(
        parameters,
        options,
        position,
        number,
        holders=tree.entries[index].holders,
        is_of_several_stages=has_stages or number != position,
        siblings=siblings,
        kind=fields[3] if len(fields) > 3 else None,
        stored_path=tree.path(index) if len(fields) > 2 else None,
    )


def merged(groups: Iterable[Group]) -> list[Group]:
    """Join the groups that different pipeline stages have in place of one plain optimizer's."""
    groups = list(groups)
    are_in_order = not any(group.is_of_several_stages for group in groups)
    result = []
    seen: set[Key] = set()
    for parts in _joined(groups):
        listed, is_ordered = parts[0].parameters, True
        if len(parts) > 1:
            ordered = _in_model_order(parts, are_in_order=are_in_order)
            is_ordered = ordered is not None
            listed = ordered or list({p.key: p for it in parts for p in it.parameters}.values())
            # The names let whoever loads the export check the order.
            listed = [p._replace(label=p.label or str(p.key).rpartition("/")[2]) for p in listed]
        listed = [parameter for parameter in listed if parameter.key not in seen]
        seen.update(parameter.key for parameter in listed)
        result.append(dataclasses.replace(parts[0], parameters=listed, is_ordered=is_ordered))
    return result


def _in_model_order(parts: list[Group], *, are_in_order: bool) -> list[Parameter] | None:
    """The parameters of several stages' groups as one list; None if their order is unknown."""
    by_name: dict[stage_order.Name, Parameter] = {}
    stages, siblings = [], defaultdict(list)
    for group in sorted(parts, key=lambda it: it.holders & -it.holders):  # By their lowest rank.
        named = {stage_order.split(p.stored_key or p.key): p for p in group.parameters}
        stages.append(list(named))
        by_name = named | by_name
        for path, names in group.siblings:
            siblings[stage_order.split(path)].append(names)
    order = stage_order.merge(stages, siblings, are_in_order=are_in_order)
    if order is None or len(order) != len({p.key for it in parts for p in it.parameters}):
        return None
    return [by_name[name] for name in order]


def _joined(groups: Iterable[Group]) -> list[list[Group]]:
    """Partition the groups into sets, each of which is one group of the whole model's optimizer.

    A group joins the first set that has its settings and no other group of its optimizer. A set
    that began at the group's own position is preferred.
    """
    joined: list[list[Group]] = []
    ranks: dict[tuple[int, int], int] = defaultdict(int)
    """By set and by the number of an optimizer's first group: the ranks with a group in that set.
    """
    candidates: dict[Hashable, list[int]] = defaultdict(list)
    passed: dict[Hashable, int] = defaultdict(int)
    """How many sets each search has ruled out.

    A set that is closed to an optimizer stays closed.
    """
    for group in groups:
        settings, start = _comparable(group.options), group.number - group.position
        wishes = (settings, group.position), (settings, None)
        for wish in wishes:
            sets, search = candidates[wish], (wish, start, group.holders)
            while passed[search] < len(sets) and ranks[sets[passed[search]], start] & group.holders:
                passed[search] += 1
            if passed[search] < len(sets):
                chosen = sets[passed[search]]
                break
        else:
            chosen = len(joined)
            joined.append([])
            for wish in wishes:
                candidates[wish].append(chosen)
        joined[chosen].append(group)
        ranks[chosen, start] |= group.holders
    return joined


def build(
    tree: ManifestTree,
    index: int,
    decoder: Decoder,
    child: Callable[[int], Any],
    *,
    by_name: bool = False,
) -> Any:
    """`ManifestTree.build`, with an optimizer in the numbered form that torch takes.

    With `by_name`, each parameter's name stands in the place of its number.
    """
    if tree.entries[index].kind == CONTAINER and tree.entries[index].type == containers.OPTIMIZER:
        return _state_dict(tree, index, decoder, child, by_name=by_name)
    built = tree.build(index, decoder, child)
    return named_forms.with_new_names(built, tree.source) if type(built) is dict else built


def _state_dict(
    tree: ManifestTree, index: int, decoder: Decoder, child: Callable[[int], Any], *, by_name: bool
) -> Any:
    """The state dict that a plain optimizer over the plain model would have."""
    saved = read(tree, index, decoder)
    if saved is None:
        raise CorruptCheckpointError(f"{tree.path(index)} is damaged: it is not an optimizer.")
    state: dict[Any, Any] = {}
    groups = []
    count = 0
    mine = [group for group in saved.groups if tree.is_among(group.holders)]
    for group in merged(mine or saved.groups):
        if not (group.is_ordered or by_name or tree.is_lenient):
            raise _unknown_order(tree.path(index), group)
        # A parameter that is listed twice has its last number in both places, as in torch.
        listed = enumerate(group.parameters, count)
        number_of = {p.key: p.key if by_name else number for number, p in listed}
        numbers = [number_of[parameter.key] for parameter in group.parameters]
        count += len(numbers)
        for key, number in number_of.items():
            if key in saved.state:
                state[number] = child(saved.state[key])
        labels = [parameter.label for parameter in group.parameters if parameter.label]
        names = {"param_names": labels} if labels else {}
        groups.append({**group.options, **names, "params": numbers})
    rest = {decoder.key(key): child(inner) for key, inner in saved.rest.items()}
    if isinstance(other := rest.pop("other_state", None), dict):
        state.update(other)
    return {"state": state, "param_groups": groups, **rest}


def _unknown_order(path: str, group: Group) -> StateMismatchError:
    return StateMismatchError(
        f"{path} was saved by pipeline stages, and the checkpoint does not say in which order the "
        f"whole model has {some(str(it.key) for it in group.parameters)}. A stock optimizer's "
        "state dict goes by that order, so none was made. Restore it into the whole model and its "
        "optimizer, which goes by name, and save those; or leave it out with `only=`. Stages that "
        "set the other stages' layers to None, and do not delete them, store their order."
    )
