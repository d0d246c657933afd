"""Every use of a private name in torch. A new torch release can break only this module.

It must break loudly, so `getattr` has a default only for marks that torch sets on some instances.
"""

from __future__ import annotations

import copy
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from shardkeep.common.schema import Shape

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

WRAPPER_ATTRIBUTES = {
    "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module",
    "_forward_module", "_original_module",
}  # fmt: skip
"""The attributes under which wrappers, such as compile's and FSDP1's, hold their module."""
EXTRA_STATE = "_extra_state"
_MAY_LACK_SHARD_ORDER = torch.__version__ < "2.10"
_Parameter = torch.nn.Parameter


def is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance`, without the import: until a module is loaded, its classes have no instances."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def dtensor_class() -> type | None:
    """None until the program has imported DTensor, which takes half as long as importing torch."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(value: Any) -> TypeGuard[DTensor]:
    return isinstance(value, dtensor_class() or ())


def timeout_of(process_group: Any) -> float:
    """How many seconds a group's collectives wait. A third party's backend may not say."""
    backends = map(process_group._get_backend, process_group._device_types)
    options = (getattr(backend, "options", None) for backend in backends)
    return max((it._timeout.total_seconds() for it in options if it), default=0.0)


def is_sharded_tensor(value: Any) -> bool:
    return is_a(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def local_tensor(dtensor: Any) -> torch.Tensor:
    """`to_local` without autograd, which would cost more than the copy of a small tensor."""
    local = dtensor._local_tensor
    if type(local) is not torch.Tensor and type(local).__name__ == "AsyncCollectiveTensor":
        return local.wait()
    return local


def spec(dtensor: Any) -> Any:
    """The DTensor's spec, which gives `mesh`, `placements` and `shape` far faster than it does."""
    return dtensor._spec


def unwrapped(dtensor: Any) -> tuple[Any, Hashable]:
    """The local tensor as it is, and a key that is equal for DTensors that are sharded alike.

    The key has the mesh's `id`, so it means something only while the DTensor lives.
    """
    spec = dtensor._spec
    placements, shape = spec.placements, spec.tensor_meta.shape
    if len(placements) == 1 and type(placements[0]).__name__ == "Shard":  # Comparing them is slow.
        return dtensor._local_tensor, (id(spec.mesh), placements[0].dim, shape)
    return dtensor._local_tensor, (id(spec.mesh), placements, shape, _shard_order(spec))


def like(dtensor: Any, local: torch.Tensor) -> Any:
    """A DTensor that is sharded like this one, around a local tensor of the same shape."""
    spec = dtensor._spec
    if local.dtype is not spec.tensor_meta.dtype:
        spec = copy.copy(spec)
        spec.tensor_meta = spec.tensor_meta._replace(dtype=local.dtype)
    return type(dtensor)(local, spec, requires_grad=False)


def replicated(dtensor: Any, local: torch.Tensor) -> Any:
    """A DTensor on that one's mesh. `from_local` would move the tensor to the mesh's device."""
    from torch.distributed.tensor import Replicate

    spec = dtensor._spec
    meta = type(spec.tensor_meta)(local.shape, local.stride(), local.dtype)
    whole = type(spec)(spec.mesh, (Replicate(),) * spec.mesh.ndim, tensor_meta=meta)
    return type(dtensor)(local, whole, requires_grad=False)


def has_context(index: int) -> bool:
    """Whether this process has used that CUDA device. Asking does not start it."""
    return torch._C._cuda_hasPrimaryContext(index)  # type: ignore[attr-defined,unused-ignore]


def split_factor(placement: Any) -> int | None:
    """1 for `Shard`, the factor for a strided shard, and None for any other placement."""
    name = type(placement).__name__
    return {"Shard": 1}.get(name) if name != "_StridedShard" else int(placement.split_factor)


def _shard_order(dtensor_spec: Any) -> Any:
    """Before torch had this attribute, a dimension was always sharded in the mesh's order."""
    if _MAY_LACK_SHARD_ORDER and not hasattr(dtensor_spec, "shard_order"):
        return None
    return dtensor_spec.shard_order


def shards_in_mesh_order(dtensor_spec: Any) -> bool:
    order = _shard_order(dtensor_spec) or ()
    return all(list(entry.mesh_dims) == sorted(entry.mesh_dims) for entry in order)


def is_parameter(tensor: torch.Tensor) -> bool:
    """`isinstance(tensor, Parameter)`, in a quarter of the time."""
    return _Parameter in type(tensor).__mro__ or getattr(tensor, "_is_param", False)


def written_and_read(operator: Any, args: Any, kwargs: Any) -> tuple[list[Any], list[Any]]:
    """The arguments that an ATen operator writes to, and the others. Lists are flattened."""
    written: list[Any] = []
    read: list[Any] = []
    for position, declared in enumerate(operator._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(declared.name)
        is_written = declared.alias_info is not None and declared.alias_info.is_write
        (written if is_written else read).extend(value if type(value) in (list, tuple) else [value])
    return written, read


def is_only_zeros(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def overrides_dispatch(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def wrapper(kind: Any, shape: Shape, strides: Shape, dtype: Any, device: Any) -> torch.Tensor:
    """An instance of a subclass that has no memory of its own, as `torch.load` makes one."""
    return torch.Tensor._make_wrapper_subclass(
        kind, shape, strides=strides, dtype=dtype, device=device
    )


def attributes(tensor: torch.Tensor) -> dict[str, Any]:
    """A subclass's attributes, less the marks that torch puts on a parameter or a buffer."""
    marks = ("_is_param", "_is_buffer", "persistent", "_dynamo_static_input_type")
    return {name: it for name, it in vars(tensor).items() if name not in marks}


def coordinates(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor, coalesced or not."""
    return sparse._indices(), sparse._values()


def quantized(dtype: torch.dtype, device: torch.device, parts: dict[str, Any]) -> torch.Tensor:
    """A quantized tensor on the very memory of its integers, scales and zero points."""
    data, scale, zero = parts["integers"], parts["scale"], parts["zero_point"]
    if "axis" in parts:
        tensor = torch._empty_per_channel_affine_quantized(
            (0,), scales=scale, zero_points=zero, axis=parts["axis"], dtype=dtype, device=device
        )
    else:
        tensor = torch._empty_affine_quantized(
            (0,), scale=scale, zero_point=zero, dtype=dtype, device=device
        )
    return tensor.set_(data.untyped_storage(), data.storage_offset(), data.shape, data.stride())


def running_module(module: torch.nn.Module) -> Any:
    """Of a wrapper that holds a model twice, as it was given and as it runs, the latter."""
    inside = module._modules
    return inside.get("_forward_module", module) if "_original_module" in inside else module


def unsharded_copies() -> dict[int, tuple[Any, Any, Any]]:
    """By `storage_id`, each temporary parameter of FSDP2, with the sharded one and their module."""
    if "torch.distributed.fsdp" not in sys.modules:
        return {}
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    # An instance has this attribute only after its first all-gather, so the class is asked.
    if "_unsharded_param" not in FSDPParam.__annotations__:
        raise AttributeError(f"FSDPParam of torch {torch.__version__} has no `_unsharded_param`.")
    found = {}
    for module, reference in list(_module_state_mapping.items()):
        if isinstance(state := reference(), FSDPState):
            for parameter in (p for group in _fsdp_groups(state) for p in group.fsdp_params):
                if type(whole := getattr(parameter, "_unsharded_param", None)) is _Parameter:
                    found[storage_id(whole)] = whole, parameter.sharded_param, module
    return found


def _fsdp_groups(state: Any) -> list[Any]:
    """Older releases of torch have at most one group of parameters for a module."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def children(module: torch.nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, this has a module under each of its names, and has None too."""
    return module._modules


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    skip = module._non_persistent_buffers_set
    return {name: b for name, b in module._buffers.items() if b is not None and name not in skip}


def has_non_persistent_buffers(module: torch.nn.Module) -> bool:
    return bool(module._non_persistent_buffers_set)


def non_persistent_buffers(module: torch.nn.Module) -> dict[str, Any]:
    skip = module._non_persistent_buffers_set
    return {name: b for name, b in module._buffers.items() if b is not None and name in skip}


def is_from(function: Any, package: str | tuple[str, ...]) -> bool:
    """Whether the name of the module that defines it has this prefix, or one of these."""
    return str(getattr(function, "__module__", "")).startswith(package)


def with_own_state_dicts(modules: list[tuple[str, torch.nn.Module]]) -> list[str]:
    """The names of the modules whose state dict passes through a custom override or hook."""
    kinds = {
        kind
        for kind in {type(module) for _, module in modules}
        if not (is_from(kind.state_dict, "torch.") and is_from(kind._save_to_state_dict, "torch."))
    }
    return [
        name
        for name, module in modules
        if type(module) in kinds
        or (
            module._state_dict_hooks
            and not all(is_from(hook, "torch.") for hook in module._state_dict_hooks.values())
        )
    ]


def is_quantized_layer(module: torch.nn.Module) -> bool:
    """Whether it is one of torch's, which have packed weights in the place of parameters."""
    packs = hasattr(module, "_packed_params") or hasattr(module, "_all_weight_values")
    return packs and is_from(type(module), "torch.ao.")


def loading_code(module: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    """What `load_state_dict` runs for this module, apart from `Module`'s own copying.

    The first list has the functions that are given the state dict: an override of
    `_load_from_state_dict`, and the pre-hooks. The second has the post-hooks.
    """
    method = vars(module).get("_load_from_state_dict") or type(module)._load_from_state_dict
    before = [] if method is torch.nn.Module._load_from_state_dict else [method]
    for hook in module._load_state_dict_pre_hooks.values():
        before.append(hook.hook if isinstance(hook, torch.nn.modules.module._WrappedHook) else hook)
    return before, list(module._load_state_dict_post_hooks.values())


def fills_in_batch_count(module: torch.nn.Module) -> bool:
    """Whether it keeps its `num_batches_tracked` if a state dict before version 2 lacks that."""
    return isinstance(module, torch.nn.modules.batchnorm._NormBase)


def has_weight_norm_hook(module: torch.nn.Module) -> bool:
    """Whether it has the hook that renames the `_g` and `_v` keys of the old `weight_norm`."""
    names = (getattr(function, "__name__", None) for function in loading_code(module)[0])
    return "_weight_norm_compat_hook" in names


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """A clone that takes no memory until one of the two is written to."""
    return torch._lazy_clone(tensor)


def loads_as_stock(optimizer: torch.optim.Optimizer) -> bool:
    """Whether no override or pre-hook sees the state dict that the optimizer is given."""
    is_stock = type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
    is_stock &= "load_state_dict" not in vars(optimizer)
    return is_stock and not optimizer._optimizer_load_state_dict_pre_hooks


def copy_modules(root: torch.nn.Module, replace: Callable[[Any], Any]) -> torch.nn.Module:
    """A copy of a module tree, with `replace(tensor)` for each parameter and buffer.

    Other attributes are shared, except that containers are copied and bound methods are bound to
    the copies. Hooks that would act on the original are left out: FSDP2's load hooks, and all that
    run before `state_dict`, which have only side effects.
    """
    copies = {id(module): object.__new__(type(module)) for module in root.modules()}
    for module in root.modules():
        attributes = vars(copies[id(module)])
        for name, value in vars(module).items():
            if name in ("_parameters", "_buffers"):
                attributes[name] = {key: t if t is None else replace(t) for key, t in value.items()}
            elif name == "_state_dict_pre_hooks":
                attributes[name] = OrderedDict()
            elif name in ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"):
                hooks = (h for h in value.values() if not is_from(h, "torch.distributed.fsdp."))
                attributes[name] = dict(enumerate(_rebound(hook, copies) for hook in hooks))
            elif type(value) in (list, dict, set, OrderedDict):
                attributes[name] = value.copy()
            else:
                attributes[name] = _rebound(value, copies)
        attributes["_modules"] = {key: copies.get(id(it)) for key, it in module._modules.items()}
    return copies[id(root)]


def _rebound(function: Any, copies: dict[int, torch.nn.Module]) -> Any:
    """The hook or method, bound to the copy of its module. Anything else is returned as it is."""
    if isinstance(function, torch.nn.modules.module._WrappedHook):
        owner = copies.get(id(function.module())) if function.with_module else None
        return type(function)(_rebound(function.hook, copies), owner)
    if isinstance(function, types.MethodType) and id(function.__self__) in copies:
        return types.MethodType(function.__func__, copies[id(function.__self__)])
    return function


def without_memory(kind: Any, shape: Shape, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass whose `__torch_dispatch__` does all its work."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def changes_an_argument(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def has_own_state_dict(optimizer: torch.optim.Optimizer) -> bool:
    overrides = type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
    return overrides or bool(optimizer._optimizer_state_dict_post_hooks)


def has_iterator(loader: Any) -> bool:
    """Whether a DataLoader keeps an iterator between two calls of `iter`."""
    return loader._iterator is not None


def version(tensor: torch.Tensor) -> int:
    """The version counter, which rises with most changes in place, though not with all."""
    return tensor._version


class FlatPart(NamedTuple):
    """What this rank has of one original parameter, inside an FSDP1 flat parameter."""

    owners: list[tuple[torch.nn.Module, str]]
    """The module and attribute that the parameter had; several if it is tied."""
    shape: Shape
    first: int
    """The first element here, counted in the flattened original."""
    length: int
    shard: torch.Tensor
    offset: int
    """Where that element is in `shard`."""
    parameter: torch.Tensor
    """What an optimizer is given: the original parameter, or else the flat one."""
    is_flat: bool
    is_sharded: bool


def is_fsdp1(module: Any) -> bool:
    return is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def is_flat_parameter(tensor: Any) -> bool:
    return bool(getattr(tensor, "_is_flat_param", False))


def is_flattened(parameter: Any) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def lost_parameters_to_fsdp1(module: torch.nn.Module) -> bool:
    """Whether FSDP1 has deleted the module's parameters, as it does without `use_orig_params`."""
    return vars(module).get("_fsdp_use_orig_params") is False and not is_fsdp1(module)


def flat_parts(wrapper: Any) -> Iterator[FlatPart]:
    if not wrapper._handle:
        return
    flat = wrapper._handle.flat_param
    shard = getattr(flat, "_local_shard", flat).detach()
    for i, (info, shape, here) in enumerate(
        zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    ):
        owners = [(info.module, info.param_name)] + [
            (shared.module, shared.param_name)
            for shared in flat._shared_param_infos
            if shared.prim_module is info.module and shared.prim_param_name == info.param_name
        ]
        first, length, offset = (
            (here.intra_param_start_idx, here.numel_in_shard, here.offset_in_shard)
            if here.in_shard
            else (0, 0, 0)
        )
        original = flat._params[i] if flat._params is not None else None
        parameter = flat if original is None else original
        yield FlatPart(
            owners=owners,
            shape=tuple(shape),
            first=first,
            length=length,
            shard=shard,
            offset=offset,
            parameter=parameter,
            is_flat=original is None,
            is_sharded=wrapper._handle.uses_sharded_strategy,
        )


def flattens_dtensors(wrapper: Any) -> bool:
    return bool(wrapper._handle) and any(wrapper._handle.flat_param._param_extensions)


def reshard_fsdp1(wrapper: Any) -> None:
    """Drop full parameters that a forward without a backward left, which would now be stale."""
    from torch.distributed.fsdp._runtime_utils import _reshard

    handle = wrapper._handle
    started = handle and wrapper._is_root is not None
    if started and handle.uses_sharded_strategy and not handle.needs_unshard():
        _reshard(wrapper, handle, True)


def module_version(module: torch.nn.Module) -> int:
    return module._version
