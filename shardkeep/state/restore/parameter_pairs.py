"""Pairs a live optimizer's parameters with the saved ones, and reports what does not fit."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch.nn.parameter import is_lazy

from shardkeep.common import torch_private
from shardkeep.common.schema import TENSOR, Entry, Shape
from shardkeep.state import shards
from shardkeep.state.live import (
    NamedParameter,
    OptimizerNode,
    StageOptimizer,
)
from shardkeep.state.optimizers import discovery, kinds
from shardkeep.state.optimizers.saved import (
    Group,
    Parameter,
    SavedOptimizer,
    merged,
)
from shardkeep.state.restore import keys
from shardkeep.state.restore.rebuild import Rebuilder

_SHAPED_LIKE_PARAMETER = ("exp_avg", "momentum_buffer", "square_avg", "sum", "prev", "ax")
"""In the optimizers of `torch.optim`, these have the shape of their parameter."""
Matches = dict[NamedParameter, keys.Listed]
START_AFRESH = "Name that state in `skip=`, so that it starts afresh."


class ParameterPairs:
    """Which saved parameter each live one continues, and which are skipped or have grown."""

    def __init__(
        self, rebuilder: Rebuilder, optim: OptimizerNode, index: int, saved: SavedOptimizer
    ) -> None:
        self._rebuilder, self._saved = rebuilder, saved
        self._tree, self._mismatches = rebuilder.tree, rebuilder.mismatches
        self._path, self._prefix = self._tree.path(index), self._tree.prefix(index)
        self._has_torchs_step = torch_private.is_from(optim.stages[0].inner.step, "torch.optim.")
        self._expected_shapes: list[tuple[str, StageOptimizer, torch.Tensor, tuple[int, ...]]] = []
        """The parameters whose state fits only if their module resizes them as it loads."""
        self.skipped: set[NamedParameter] = set()
        """The parameters that keep their live state because of `skip=`."""
        self.grown: dict[NamedParameter, Shape] = {}
        """The saved shape of each parameter whose state is padded with zeros."""
        self.matches = self._pair(optim)
        self.is_refused = self._path in self._mismatches.mismatched
        """Whether the optimizer as a whole does not fit."""
        if not self.is_refused:
            self._check(optim)

    def check_resized_parameters(self) -> None:
        """After the loads: drop and report the state of parameters that kept another shape."""
        report = self._rebuilder.report
        for path, stage, parameter, shape in self._expected_shapes:
            if tuple(parameter.shape) != shape:
                stage.inner.state.pop(parameter, None)
                report.mismatched.append(path)
                report.details.append(
                    f"{path} has shape {shape}, but its parameter has {tuple(parameter.shape)}."
                )

    def _pair(self, optim: OptimizerNode) -> Matches:
        """Pair live and saved parameters by name.

        Where one side has no names they are paired by position, if the groups have the same sizes.
        """
        mine = [group for group in self._saved.groups if self._tree.is_among(group.holders)]
        ordered = merged(mine or self._saved.groups)
        flat = [(g, p) for g in ordered for p in g.parameters]
        live = [named for *_, named in discovery.positions(optim)]
        groups, is_ours = [*mine, *self._saved.groups], self._saved.is_ours
        matches = keys.of_parameters(live, groups, is_ours=is_ours, saved_as=self._saved_as)
        used = {parameter.key for _, parameter in matches.values()}
        is_paired = len(matches) == len(live)
        for position, named in enumerate([] if is_paired else self._by_position(optim, ordered)):
            if named not in matches:
                key = flat[position][1].key
                if key not in used and (isinstance(key, int) or not named.names):
                    matches[named] = flat[position]
        in_order = [p.key for _, p in flat] == [s in matches and matches[s][1].key for s in live]
        if difference := self._other_kind(optim, matches):
            self._mismatches.add(self._path, *difference, kinds.REMEDY)
        elif isinstance(optim.stages[0].inner, torch.optim.LBFGS) and not in_order:
            what = ("has one history over its parameters in their order", "another order")
            self._mismatches.mismatched[self._path] = what
        return matches

    def _by_position(self, optim: OptimizerNode, groups: list[Group]) -> list[NamedParameter]:
        """The live parameters that the saved groups list, in order; or none if no sizes agree.

        Those that the source's model lacks, or that `skip=` names, may have been added since.
        """
        if not all(group.is_ordered for group in groups):
            return []
        live = [[named for _, named in pairs] for stage in optim.stages for pairs in stage.groups]
        listed = [named for group in live for named in group if named.names]
        absent = {it for it in listed if self._tree.tensors.keys().isdisjoint(self._saved_as(it))}
        skipped = {
            named
            for named in listed
            for name in named.names
            if any(map(self._rebuilder.skip.covers, (name, f"{self._prefix}state/{name}")))
        }
        for added in (absent, set(), skipped):
            old = [[named for named in group if named not in added] for group in live]
            sizes = [len(rest) for rest, group in zip(old, live, strict=True) if rest or not group]
            if sizes == [len(group.parameters) for group in groups]:
                return [named for group in old for named in group]
        return []

    def _check(self, optim: OptimizerNode) -> None:
        """Report the parameters whose state is missing or does not fit, and unexpected state."""
        matches, skip = self.matches, self._rebuilder.skip
        self._mismatches.passed_over.update(
            at for key, at in self._saved.state.items() if not skip.covers(str(key))
        )
        for position, (stage, _, tensor, named) in enumerate(discovery.positions(optim)):
            paths = [f"{self._prefix}state/{name}" for name in named.names or [str(position)]]
            parameter = matches[named][1] if named in matches else None
            shape = None
            if parameter:
                shape = named.shape if is_lazy(tensor) else self._saved_shape(parameter, named)
            if self._is_skipped(named, parameter, paths, fits=shape == named.shape):
                self.skipped.add(named)
                if parameter:
                    self.take(parameter)
            elif parameter is None or shape is None:
                self._mismatches.missing.append(paths[0])
            elif shape != named.shape and self._may_grow(named, paths, shape):
                self.grown[named] = shape
                if not self._check_padding(parameter, paths[0], shape):
                    self.take(matches.pop(named)[1])
            elif shape in map(self._rebuilder.saved_shapes.get, named.names):
                self._expected_shapes.append((paths[0], stage, tensor, shape))
            elif shape != named.shape:
                self._mismatches.add_shapes(paths[0], shape, named.shape)
                self.take(matches.pop(named)[1])

    def _other_kind(self, optim: OptimizerNode, matches: Matches) -> kinds.Difference | None:
        """Compare each live group with the saved one that it would continue.

        If no parameter has a match, they are compared with the first, which names the real cause.
        """
        for stage in optim.stages if self._saved.groups else ():
            for g, pairs in enumerate(stage.groups):
                found = (matches[named] for _, named in pairs if named in matches)
                group, parameter = next(found, (self._saved.groups[0], None))
                if parameter is None and matches:
                    continue
                settings = discovery.options(stage, g)
                if group.kind is not None:
                    if kinds.are_one_adam(group.kind, group.options, stage.inner, settings):
                        continue
                    difference = kinds.of_names(group.kind, stage.inner)
                else:
                    index = self._saved.state.get(parameter.key, -2) if parameter else -2
                    state = self._tree.children(index)
                    difference = kinds.of_optimizers(group.options, state, stage.inner, settings)
                if difference:
                    return difference
        return None

    def _is_skipped(
        self, named: NamedParameter, parameter: Parameter | None, paths: list[str], *, fits: bool
    ) -> bool:
        """Whether `skip=` names any of this state, or names a parameter that it does not fit."""
        if not (skip := self._rebuilder.skip):
            return False
        index = self._saved.state.get(parameter.key, -2) if parameter else -2
        if not skip.entries.isdisjoint((index, *self._tree.children(index).values())):
            return True
        return any(map(skip.covers, paths if fits else [*paths, *named.names]))

    def _may_grow(self, named: NamedParameter, paths: list[str], shape: Shape) -> bool:
        is_named = any(map(self._rebuilder.grow.covers, [*paths, *self._saved_as(named)]))
        return is_named and shards.fits_in(shape, named.shape)

    def _check_padding(self, parameter: Parameter, path: str, shape: Shape) -> bool:
        """Only the algorithm knows how state of another shape than its parameter's would grow."""
        tree = self._tree
        for key, index in tree.children(self._saved.state.get(parameter.key, -2)).items():
            entry = tree.entries[index]
            is_dense = entry.kind == TENSOR and not tree.is_subclass(index)
            if tree.children(index) or (is_dense and entry.detail not in ((), shape)):
                there = f"has {key!s}, which is no plain tensor of the parameter's shape,"
                self._mismatches.add(path, there, "would have to grow", START_AFRESH)
                return False
        return True

    def _saved_as(self, named: NamedParameter) -> Iterator[str]:
        """The names under which the parameter's state may be stored.

        A tied parameter's state is stored under only one of its names, which this state may lack.
        """
        former_paths = self._rebuilder.former_paths
        names = (
            [former_paths.get(name, name) for name in named.names] if former_paths else named.names
        )
        yield from names
        if self._saved.is_ours:
            yield from (other for name in names for other in self._ties.get(name, ()))

    @functools.cached_property
    def _ties(self) -> dict[str, list[str]]:
        """For each saved tensor's path, all the paths that it had."""
        paths: dict[int, list[str]] = {}
        for path, index in self._tree.tensors.items():
            # A subclass is tied if its inner tensors are.
            parts = self._tree.children(index).values()
            first = next((at for at in parts if self._tree.entries[at].kind == TENSOR), index)
            tie = self._tree.entries[first].tie
            paths.setdefault(first if tie < 0 else tie, []).append(path)
        return {path: tied for tied in paths.values() for path in tied}

    def saved_parameter(self, named: NamedParameter) -> Entry | None:
        """The entry of the parameter itself, if the source has it under the live name."""
        tensors = self._tree.tensors
        return next((self._tree.entries[tensors[n]] for n in named.names if n in tensors), None)

    def _saved_shape(self, parameter: Parameter, named: NamedParameter) -> tuple[int, ...]:
        """The shape of the parameter that the state was saved for; the live one if it is unknown.

        Our checkpoints store it. Another tool's file may have the parameter itself. The state tells
        it only for torch's own algorithms: others keep moments of any shape, such as low-rank ones.
        """
        if parameter.shape is not None:
            return parameter.shape
        if self._has_torchs_step:
            state = self._tree.children(self._saved.state.get(parameter.key, -2))
            for key in _SHAPED_LIKE_PARAMETER:
                if key in state and self._tree.entries[state[key]].kind == TENSOR:
                    return self._tree.entries[state[key]].detail
            if not state:
                return named.shape
        entry = self.saved_parameter(named)
        return entry.detail if entry and entry.kind == TENSOR else named.shape

    def take(self, parameter: Parameter) -> int | None:
        index = self._saved.state.get(parameter.key)
        if index is not None:
            self._mismatches.taken.update(self._tree.variants(index))
        return index
