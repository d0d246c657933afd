"""Calls a module's `load_state_dict`, once, after the read, and collects what it reports."""

from __future__ import annotations

import contextlib
import copy
import inspect
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from shardkeep.common import devices, torch_private
from shardkeep.common.tensor_bytes import to_bytes
from shardkeep.common.torch_private import EXTRA_STATE
from shardkeep.errors import some, warn
from shardkeep.state import handlers
from shardkeep.state.custom_loading import is_below, overrides
from shardkeep.state.markers import Sharded
from shardkeep.state.modules import ModuleState
from shardkeep.state.restore import parameter_identity
from shardkeep.state.restore.mismatches import LoadReport
from shardkeep.state.shards import PLAIN_TENSORS
from shardkeep.state.values import containers

_TORCH_ERROR = "Error(s) in loading state_dict for"
_SIZE_MISMATCH = re.compile(r"size mismatch for (.+?): copying a param")


class _Keys(NamedTuple):
    """What a call of `load_state_dict` did not take, by raw name."""

    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]


class ModuleLoader:
    """Loads the module at one path of the state, or each of its pipeline stages.

    Args:
        prefix: The module's path, as it begins the paths of its entries.
        skipped: The plain names of the entries that are to stay as they are.
        has_versions: Whether the checkpoint has a state dict's `_metadata` there.
        has_fresh_parameters: Whether the extra state has a parameter, which gets a fresh tensor.
    """

    def __init__(
        self,
        modules: tuple[ModuleState, ...],
        prefix: str,
        report: LoadReport,
        *,
        skipped: set[Any],
        has_versions: bool,
        has_fresh_parameters: bool,
    ) -> None:
        self._modules = modules
        self._prefix = prefix
        self._report = report
        self._skipped = skipped
        self._has_versions = has_versions
        self._has_fresh_parameters = has_fresh_parameters

    def load(self, entries: dict[Any, Any]) -> None:
        """`entries` is by plain name. Its `_metadata` has the versions that are not the live ones.

        An entry is either the module's own tensor, already filled, or a fresh value.
        """
        known = set().union(*(module.entries for module in self._modules))
        extra = [name for name in entries if name not in known]
        for module in self._modules:
            if module.fsdp1_wrappers:
                with self._keeping_parameters(module):
                    _load_fsdp1(module, entries)
                continue
            names = [name for name in module.raw_names if name in entries]
            names += [
                name
                for name in extra
                if is_below(name, module.custom_loading.checks_keys)
                and not module.is_in_absent_layer(name)
            ]
            self._load(module, {name: entries[name] for name in names}, entries)

    def _load(self, module: ModuleState, given: dict[Any, Any], entries: dict[Any, Any]) -> None:
        left = module.left_out | self._skipped
        absent = [n for n in module.raw_names if n not in given and n not in left]
        has_other_names = bool(absent) or not given.keys() <= module.entries.keys()
        other_versions = containers.module_versions(entries) or {}
        if not module.custom_loading and not other_versions:
            _drop_filled_parameters(module, given)
        with _frozen_entries(module, left) as frozen, self._keeping_parameters(module):
            raw = _raw_state_dict(module, frozen | given)
            # A source with no versions and the live names is loaded under the live versions.
            # One with other names is loaded as after `torch.load`, with none.
            if self._has_versions or not has_other_names:
                _set_versions(raw, module, other_versions)
            keys = _call(module, raw, strict=self._report.is_strict)
        missing = [name for name in map(module.plain_name, keys.missing) if name not in left]
        self._note_missing(module, missing, absent)
        self._note_unexpected(module, keys.unexpected, raw)
        self._report.mismatched += (self._path(module, key) for key in keys.mismatched)

    def _keeping_parameters(self, module: ModuleState) -> contextlib.AbstractContextManager[None]:
        may_assign = self._has_fresh_parameters or module.custom_loading.reads_entries
        return parameter_identity.kept([module.module] if may_assign else [])

    def _path(self, module: ModuleState, key: Any) -> str:
        return f"{self._prefix}{module.plain_name(key)}"

    def _note_missing(self, module: ModuleState, names: list[str], absent: list[Any]) -> None:
        """`absent` has the entries of the live state dict that the checkpoint lacks."""
        if not module.custom_loading:  # The matcher has compared all the keys.
            names = [n for n in names if n not in module.raw_names and n not in module.parameters]
        if not names:
            return
        tensors = module.parameters.keys() | module.buffers().keys()
        # A custom `state_dict` may leave out tensors, and then no checkpoint can have them. But if
        # an entry that it adds is absent, the missing tensors may be those that are made from it.
        is_complete = tensors.issuperset(absent) if module.custom_loading else True
        never_saved = {
            n for n in names if is_complete and n in tensors and n not in module.raw_names
        }
        self._report.missing += (self._prefix + name for name in names if name not in never_saved)
        # To leave out parameters is a common choice, so only buffers get a warning.
        if buffers := [n for n in names if n in never_saved and n not in module.parameters]:
            warn(
                "Not restored, because the module's own `state_dict` leaves them out: "
                f"{some(buffers)}. Save them apart, or register them with `persistent=False`."
            )

    def _note_unexpected(self, module: ModuleState, keys: list[str], raw: dict[Any, Any]) -> None:
        """A module may give keys that it cannot load, which is harmless if they are equal."""
        own = {key: None for key in keys if module.plain_name(key) in module.raw_names}
        self._report.unexpected += (self._path(module, key) for key in keys if key not in own)
        live = module.module.state_dict() if own else {}
        if lost := [key for key in own if not _is_equal(live.get(key), raw.get(key))]:
            raise RuntimeError(f"It does not take {some(lost)}, which `state_dict` gives.")


def _load_fsdp1(module: ModuleState, entries: dict[Any, Any]) -> None:
    """The flat shards are already filled, so only the extra state is left to hand over."""
    for wrapper in module.fsdp1_wrappers:
        torch_private.reshard_fsdp1(wrapper)
    for prefix, submodule in module.submodules:
        if prefix + EXTRA_STATE in entries:
            submodule.set_extra_state(entries[prefix + EXTRA_STATE])


def _drop_filled_parameters(module: ModuleState, given: dict[Any, Any]) -> None:
    """Spare torch from copying each parameter onto itself, which is slow for a DTensor."""
    filled = [given.pop(name) for name, it in module.parameters.items() if given.get(name) is it]
    torch.autograd.graph.increment_version(filled)  # The copy would have done this.


def _raw_state_dict(module: ModuleState, given: dict[Any, Any]) -> OrderedDict[Any, Any]:
    unwraps = not overrides(module.module, "load_state_dict")
    in_order = {name: given[name] for name in module.raw_names if name in given} | given
    return OrderedDict(
        (module.raw_name(name), value.local if unwraps and isinstance(value, Sharded) else value)
        for name, value in in_order.items()
    )


def _set_versions(raw: dict[Any, Any], module: ModuleState, saved: Mapping[str, Any]) -> None:
    """Give the state dict the live module versions, except where `saved` has others."""
    if (versions := containers.module_versions(module.raw)) is not None:
        if saved:
            versions = {p: saved.get(module.plain_name(p), it) for p, it in versions.items()}
        containers.set_module_versions(raw, versions)


def _call(module: ModuleState, raw: dict[Any, Any], *, strict: bool) -> _Keys:
    root = module.module
    if not module.custom_loading:
        with torch.no_grad():  # Not strict, because frozen and already filled keys are left out.
            missing, unexpected = root.load_state_dict(raw, strict=False)
        return _Keys(missing, unexpected, [])
    options = {"strict": False}
    if overrides(root, "load_state_dict") and (strict or not _takes_strict(root)):
        options = {}
    # If a shape does not fit, torch loads all the rest and raises, and so returns no keys.
    reported: list[Any] = []
    with root.register_load_state_dict_post_hook(lambda _, keys: reported.append(keys)):
        try:
            with torch.no_grad():
                result = root.load_state_dict(raw, **options)
        except RuntimeError as error:
            mismatched = _only_mismatches(str(error))
            if mismatched is None or not reported:
                raise
            return _Keys(reported[-1].missing_keys, reported[-1].unexpected_keys, mismatched)
    if result is None and options and reported:  # An override need not return what torch gave it.
        result = reported[-1]
    return _Keys(getattr(result, "missing_keys", []), getattr(result, "unexpected_keys", []), [])


def _takes_strict(module: nn.Module) -> bool:
    parameters = inspect.signature(module.load_state_dict).parameters.values()
    return any(it.name == "strict" or it.kind is it.VAR_KEYWORD for it in parameters)


def _only_mismatches(message: str) -> list[str] | None:
    """The keys of another shape, if this is torch's error and lists nothing but keys."""
    header, *errors = message.split("\n\t")
    errors = [it for it in errors if not it.startswith(("Missing key(s)", "Unexpected key(s)"))]
    matches = [_SIZE_MISMATCH.match(error) for error in errors]
    if not header.startswith(_TORCH_ERROR) or not all(matches):
        return None
    return [match[1] for match in matches if match]


@contextlib.contextmanager
def _frozen_entries(module: ModuleState, left: set[Any]) -> Iterator[dict[Any, Any]]:
    """The entries that a `Trainable` or `skip=` leaves out, where loading code may count on them.

    The user's code gets copies. The weights were converted when they were first loaded, so they
    get their present values back afterwards, whatever that code has made of the copies.
    """
    loading, entries, backups = module.custom_loading, {}, []
    for name in _frozen_names(module, left):
        entries[name] = live = module.raw[module.raw_names[name]]
        if not is_below(name, loading.reads_entries):
            continue
        if not isinstance(live, torch.Tensor):
            entries[name] = copy.copy(live)
        elif type(live) in PLAIN_TENSORS and live.layout is torch.strided and not live.is_quantized:
            backup = live.detach().to(devices.HOST, copy=True)
            backups.append((live.detach(), backup))
            entries[name] = torch_private.copy_on_write(backup)
        else:
            backups.append((live.detach(), live.detach().clone()))
            entries[name] = live.detach().clone()
    parameters = [module.parameters.get(name) for name in entries] if backups else []
    memories = [(it, it.data) for it in parameters if type(it) is nn.Parameter]
    try:
        yield entries
    finally:
        for live, backup in backups:
            live.copy_(backup)
        for parameter, memory in memories:
            parameter.data = memory


def _frozen_names(module: ModuleState, left: set[Any]) -> list[Any]:
    if not (left and module.custom_loading):
        return []
    rejecting = {p for p, it in module.submodules if handlers.of(it).rejects_frozen_entries}
    if overrides(module.module, "load_state_dict"):  # It may be strict, and so need every key.
        rejecting = set()
    return [
        name
        for name in module.raw_names
        if name in left
        and is_below(name, module.custom_loading.checks_keys)
        and not is_below(name, rejecting)
    ]


def _is_equal(one: Any, two: Any) -> bool:
    are_dense = type(one) in PLAIN_TENSORS and type(two) in PLAIN_TENSORS
    return are_dense and one.shape == two.shape and to_bytes(one) == to_bytes(two)
