"""Reads a checkpoint of DeepSpeed's ZeRO, stages 1 to 3.

ZeRO flattens each group of parameters, and gives every rank one partition of the float32 master
weights and of the optimizer's state. Stages 1 and 2 cut the flat group into one run for each rank.
Stage 3 cuts each parameter, and joins a rank's runs. The `model_states` file has the shapes.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from shardkeep.common.placeholders import Refused, StoredTensor
from shardkeep.common.schema import Shape
from shardkeep.errors import CorruptCheckpointError, UnsupportedStateError, UsageError
from shardkeep.formats import limits
from shardkeep.formats.contents import Contents
from shardkeep.formats.files import COPY_AGAIN, is_file_name, parsing
from shardkeep.formats.folders import by_rank, views
from shardkeep.formats.folders.folder import Folder
from shardkeep.formats.limits import Budget
from shardkeep.formats.unpickling import costs
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.state.names import without_wrappers

FORMAT = "DeepSpeed ZeRO"
_LATEST = "latest"
_MAX_TAG_BYTES = 255
_ANY_FILE = re.compile(r"(.*mp_rank_[0-9]+_|layer_.*-)(model|optim)_states\.pt")
_RANK_FILE = re.compile(
    r"(?P<stem>(bf16_)?zero_pp_rank_)(?P<rank>[0-9]{1,9})_mp_rank_00_(?P<kind>model|optim)_states\.pt"
)
_MODEL_SUFFIX, _OPTIMIZER_SUFFIX = "_mp_rank_00_model_states.pt", "_mp_rank_00_optim_states.pt"
_ONLY_MODEL_FILE = "mp_rank_00_model_states.pt"
_OWN_KEYS = {
    "module", "optimizer", "lr_scheduler", "buffer_names", "param_shapes", "shared_params",
    "frozen_param_shapes", "frozen_param_fragments", "sparse_tensor_module_names", "global_steps",
    "dp_world_size", "mp_world_size", "ds_config", "ds_version", "checkpoint_parallel_dimensions",
    "universal_checkpoint_info",
}  # fmt: skip
"""DeepSpeed's own keys in a `model_states` file. Any other is passed on, as the user's."""
_OPTIONAL_KEYS = {"scheduler", "step", "data_sampler", "random_ltd"}
"""DeepSpeed saves None for these if the run has no such thing."""


class _Place(NamedTuple):
    """Where a parameter lies in the ranks' partitions of its flat group."""

    group: int
    shape: Shape
    runs: list[tuple[int, int, range]]
    """For each run of its flattened elements: the rank, the offset there, and which they are."""

    def gather(self, partitions: Sequence[StoredTensor]) -> StoredTensor:
        stored = [
            box
            for rank, offset, elements in self.runs
            for box in views.run_of(partitions[rank], offset, self.shape, elements)
        ]
        return StoredTensor(partitions[0].dtype, self.shape, stored)


def tag_folder(folder: Folder, *, must_exist: bool = True) -> Folder | None:
    """The folder itself if it has DeepSpeed's files; or the one that its `latest` names."""
    if any(map(_ANY_FILE.fullmatch, folder.names)):
        return folder
    if not 0 < folder.names.get(_LATEST, 0) <= _MAX_TAG_BYTES:
        return None
    tag = (folder.location / _LATEST).read(folder.names[_LATEST]).decode(errors="replace").strip()
    if is_file_name(tag) and tag in folder.subfolders:
        inner = folder / tag
        return inner if any(map(_ANY_FILE.fullmatch, inner.names)) else None
    if must_exist and folder.subfolders:
        raise CorruptCheckpointError(
            f"{folder.location / _LATEST} names {tag}, which is no folder there. Name the folder "
            "of one checkpoint."
        )
    return None


def require_whole(tree: Any, location: StoragePath) -> None:
    """Refuse a file that holds only one rank's part."""
    if not isinstance(tree, dict) or "ds_version" not in tree:
        return
    with parsing(location):
        if _is_model_parallel(tree):
            raise _model_parallel(location)
        buffers = set(tree.get("buffer_names") or ())
        is_emptied = any(
            type(it) is StoredTensor and it.shape == (0,) and name not in buffers
            for name, it in (tree["module"] if tree.get("param_shapes") else {}).items()
        )
    if is_emptied or "optimizer_state_dict" in tree:
        raise UnsupportedStateError(
            f"{location} is one rank's part of a DeepSpeed checkpoint, and does not hold the whole "
            "weights. Name the folder that has every rank's files."
        )


def _is_model_parallel(states: dict[str, Any]) -> bool:
    """A pipeline keeps its layers in other files, and a mixture of experts its experts."""
    is_pipeline = states.get("module", {}) is None
    return is_pipeline or bool(states.get("num_experts")) or states.get("mp_world_size", 1) > 1


def _model_parallel(where: object) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"{where} was saved by DeepSpeed with tensor, pipeline or expert parallelism, and only "
        "ZeRO's data parallelism can be read. Merge it with DeepSpeed's ds_to_universal.py, or "
        "with the tool of the framework that trained it."
    )


def read(folder: Folder) -> Contents:
    models, ranks = _read_ranks(folder)
    budget, first = folder.files.budget, models[0]
    with parsing(folder.location):
        is_stage_3 = "fp32_flat_groups" in ranks[0]
        key = "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
        masters = list(zip(*(rank[key] for rank in ranks), strict=True))
        paddings = ranks[0].get("param_alignment_paddings") or [None] * len(masters)
        places: dict[str, _Place] = {}
        for group, shapes in enumerate(first["param_shapes"]):
            sizes = [it.shape[0] for it in masters[group]]
            if is_stage_3:
                places.update(_stage_3_places(group, shapes, sizes, budget))
            else:
                places.update(_stage_2_places(group, shapes, sizes, paddings[group], budget))
        weights = {name: place.gather(masters[place.group]) for name, place in places.items()}
        if is_stage_3:
            weights |= _frozen(models, budget)
        model = _model(first, weights, is_stage_3=is_stage_3)
        in_model_order = {name: places[name] for name in model if name in places}
        optimizer = _optimizer(ranks, in_model_order, masters, first.get("ds_config"))
        tree = {"model": model, "optimizer": optimizer, "scheduler": first.get("lr_scheduler")}
        tree["step"] = first.get("global_steps")
        others = {key: it for key, it in first.items() if key not in _OWN_KEYS}
        tree |= {"client_model" if key == "model" else key: it for key, it in others.items()}
        tree = {key: it for key, it in tree.items() if it is not None or key not in _OPTIONAL_KEYS}
        costs.charge_tree(tree, budget)
    return folder.contents(FORMAT, tree, is_padded=True)


def _read_ranks(folder: Folder) -> tuple[list[Any], list[Any]]:
    """The `model_states` files, and each rank's `optimizer_state_dict`."""
    names = [name for name in folder.names if _ANY_FILE.fullmatch(name)]
    found = [match for match in map(_RANK_FILE.fullmatch, names) if match]
    if len(found) + (_ONLY_MODEL_FILE in names) < len(names):
        raise _model_parallel(folder)
    if "offloaded_tensors" in folder.subfolders:
        raise UnsupportedStateError(
            f"{folder} has its state in the swap files of DeepSpeed's NVMe offload. Load it with "
            "DeepSpeed, and save it without that offload."
        )
    stems = {it["stem"] for it in found if it["kind"] == "optim"}
    if not stems:
        only_weights = f"For its `module`, name {_ONLY_MODEL_FILE}." if not found else COPY_AGAIN
        raise CorruptCheckpointError(
            f"{folder} lacks zero_pp_rank_0{_OPTIMIZER_SUFFIX} and any other rank's, or was saved "
            f"without ZeRO. {only_weights}"
        )
    if len(stems) > 1 or (_ONLY_MODEL_FILE in names and "model" in (it["kind"] for it in found)):
        raise UsageError(f"{folder} holds the files of two saves. Remove the older one's.")
    stem, size = stems.pop(), max(int(it["rank"]) for it in found) + 1
    files = folder.read(by_rank.names_of_ranks(folder, stem, _OPTIMIZER_SUFFIX, size))
    with parsing(folder.location):
        ranks = [file["optimizer_state_dict"] for file in files]
        counts = [it["partition_count"] for it in ranks]
        distinct = set(folder.files.budget.counts(list({n for it in counts for n in _listed(it)})))
        is_stage_3 = "fp32_flat_groups" in ranks[0]
    by_rank.names_of_ranks(folder, stem, _OPTIMIZER_SUFFIX, max(distinct, default=0))
    if is_stage_3:
        models = folder.read(by_rank.names_of_ranks(folder, "zero_pp_rank_", _MODEL_SUFFIX, size))
    else:
        models = folder.read([_ONLY_MODEL_FILE])
    with parsing(folder.location):
        if _is_model_parallel(models[0]) or ranks[0].get("ds_zero_partition_groups"):
            raise _model_parallel(folder)
        if distinct != {size}:
            raise UnsupportedStateError(
                f"{folder} has files of {size} ranks, for {min(distinct)} partitions. Either a "
                "smaller job saved over a larger one, and the extra files must be removed, or the "
                "state was partitioned within groups of ranks, which only DeepSpeed can read."
            )
        if len({it.get("global_steps") for it in models}) > 1:
            raise ValueError("its ranks' files are of different steps")
    return models, ranks


def _listed(value: Any) -> list[Any]:
    return value if type(value) is list else [value]


def _stage_2_places(
    group: int, shapes: Any, sizes: list[int], paddings: list[int] | None, budget: Budget
) -> Iterator[tuple[str, _Place]]:
    """The partitions, one after another, hold the parameters, one after another."""
    edges, start = list(itertools.accumulate(sizes, initial=0)), 0
    for (name, listed), padding in zip(shapes.items(), paddings or [0] * len(shapes), strict=True):
        shape = budget.shape(listed)
        stop = start + math.prod(shape)
        first, last = bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)
        runs = []
        for rank in range(first, min(last, len(sizes))):
            low, high = max(start, edges[rank]), min(stop, edges[rank + 1])
            runs.append((rank, low - edges[rank], range(low - start, high - start)))
        yield name, _Place(group, shape, runs)
        start = stop + budget.counts([padding])[0]
    if not 0 <= edges[-1] - start < 2 * len(sizes):  # The group is padded to a multiple of that.
        raise ValueError(f"its partitions have {edges[-1]:,} elements for a group of {start:,}")


def _stage_3_places(
    group: int, shapes: Any, sizes: list[int], budget: Budget
) -> Iterator[tuple[str, _Place]]:
    """Each partition has an equal share of every parameter. The last shares may be padding."""
    offset = 0
    for name, listed in shapes.items():
        yield name, _shared_equally(group, budget.shape(listed), offset, len(sizes), budget)
        offset += -(-math.prod(listed) // len(sizes))
    if set(sizes) != {offset}:
        raise ValueError(f"its partitions have {sum(sizes):,} elements, not {offset:,} each")


def _shared_equally(group: int, shape: Shape, offset: int, size: int, budget: Budget) -> _Place:
    budget.spend(limits.STEPS, size * (1 + len(shape)))
    total = math.prod(shape)
    share = -(-total // size)
    runs = [(r, offset, range(r * share, min(total, (r + 1) * share))) for r in range(size)]
    return _Place(group, shape, [run for run in runs if run[2]])


def _frozen(models: list[Any], budget: Budget) -> dict[str, StoredTensor]:
    """Stage 3 keeps each rank's share of a frozen parameter in its `model_states` file."""
    return {
        name: _shared_equally(0, budget.shape(shape), 0, len(models), budget).gather(
            [it["frozen_param_fragments"][name] for it in models]
        )
        for name, shape in (models[0].get("frozen_param_shapes") or {}).items()
    }


def _model(states: Any, parameters: dict[str, StoredTensor], *, is_stage_3: bool) -> dict[str, Any]:
    """The saved state dict, with these in place of its low-precision or emptied parameters."""
    module, buffers = states["module"], set(states["buffer_names"])
    shared = dict(states.get("shared_params") or {})
    ties = _ties_by_identity(module, parameters) | shared
    wrapped_names = {without_wrappers(name): name for name in parameters}
    model: dict[str, Any] = {}
    for name, value in module.items():
        is_tensor, is_buffer = type(value) is StoredTensor, name in buffers
        is_placeholder = is_stage_3 and is_tensor and not is_buffer and value.shape == (0,)
        if (wrapped_name := wrapped_names.get(name, name)) in parameters:
            model[wrapped_name] = parameters[wrapped_name]
        elif ties.get(name) in parameters:
            model[name] = parameters[ties[name]]
        elif is_buffer and is_tensor and value.dtype in ("float16", "bfloat16"):
            model[name] = dataclasses.replace(value, dtype="float32")
        elif not is_placeholder:
            model[name] = value
        elif name not in shared:  # Otherwise it is tied to one that was left out on purpose.
            model[name] = Refused("a parameter whose values DeepSpeed did not save")
    return model | parameters


def _ties_by_identity(module: dict[str, Any], parameters: dict[str, Any]) -> dict[str, str]:
    """For each entry that is the same object as exactly one parameter, that parameter's name.

    DeepSpeed's own list of ties leaves out a module that its parent has under two names.
    """
    names_by_id: dict[int, list[str]] = {}
    for name in parameters.keys() & module.keys():
        names_by_id.setdefault(id(module[name]), []).append(name)
    found = {name: names_by_id.get(id(value), []) for name, value in module.items()}
    return {name: names[0] for name, names in found.items() if len(names) == 1}


def _optimizer(
    ranks: list[Any], places: dict[str, _Place], masters: list[Any], config: Any
) -> dict[str, Any] | Refused:
    """The state dict that a torch optimizer over the trained parameters would have."""
    optimizers = [it.get("optimizer_state_dict", it.get("base_optimizer_state")) for it in ranks]
    if not isinstance(optimizers[0], dict):
        return Refused("an optimizer that DeepSpeed saved without its settings")
    members: dict[int, list[str]] = {}
    group_of = {
        flat_index: group
        for group, it in enumerate(optimizers[0]["param_groups"])
        for flat_index in it["params"]
    }
    if sorted(group_of) != list(range(len(masters))):
        return Refused("an optimizer whose groups are not ZeRO's")
    for name, place in places.items():
        members.setdefault(group_of[place.group], []).append(name)
    states = [
        _flat_state(optimizers, flat_index, partitions)
        for flat_index, partitions in enumerate(masters)
    ]
    if None in states or any(it.get("use_muon") for it in optimizers[0]["param_groups"]):
        return Refused("an optimizer whose state is not one value for each element")
    state, groups, numbers = {}, [], itertools.count()
    for group, saved in enumerate(optimizers[0]["param_groups"]):
        names = members.get(group, [])
        numbered = dict(zip(names, numbers, strict=False))
        # Apex's optimizers count the steps for each group, and torch's for each parameter.
        step = {"step": saved["step"]} if "step" in saved else {}
        for name, number in numbered.items():
            if flat_state := states[places[name].group]:
                own = {key: _parameter_state(it, places[name]) for key, it in flat_state.items()}
                state[number] = step | own
        listed = {"params": list(numbered.values()), "param_names": names}
        groups.append(_settings(saved, config) | listed)
    return {"state": state, "param_groups": groups}


def _flat_state(optimizers: list[Any], flat_index: int, masters: Any) -> dict[str, Any] | None:
    """A flat group's state: scalars, and lists of partitions. None if it has anything else."""
    state: dict[str, Any] = {}
    for key in optimizers[0]["state"].get(flat_index, {}):
        values = [it["state"][flat_index][key] for it in optimizers]
        if all(type(it) is StoredTensor and len(it.shape) == 1 for it in values):
            # Only the masters are saved without the padding at the group's end.
            padding = [it.shape[0] - own.shape[0] for it, own in zip(values, masters, strict=True)]
            if min(padding) < 0 or sum(padding) >= 2 * len(optimizers):
                return None
            state[key] = values
        elif type(values[0]) in (int, float) or getattr(values[0], "shape", None) == ():
            if key == "step" and len(set(map(by_rank.identity, values))) > 1:
                raise ValueError("its ranks' files are of different steps")
            state[key] = values[0]
        else:
            return None
    return state


def _parameter_state(value: Any, place: _Place) -> Any:
    """One parameter's part of its group's state.

    Each gets a `step` tensor of its own, or the optimizer would increment it once per parameter.
    """
    if type(value) is list:
        return place.gather(value)
    return dataclasses.replace(value) if type(value) is StoredTensor else value


def _settings(group: dict[str, Any], config: Any) -> dict[str, Any]:
    """A group's settings, with those of DeepSpeed's FusedAdam and CPUAdam in torch's terms."""
    settings = {key: value for key, value in group.items() if key != "step"}
    if settings.get("bias_correction") is not True or "max_coeff" in settings:  # LAMB has that.
        return settings
    del settings["bias_correction"]
    named = config.get("optimizer") if isinstance(config, dict) else None
    if isinstance(named, dict) and (kind := str(named.get("type")).lower()) in ("adam", "adamw"):
        mode = (named.get("params") or {}).get("adam_w_mode", True)
        settings["decoupled_weight_decay"] = kind == "adamw" or bool(mode)
    return settings
