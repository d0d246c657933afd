"""A tensor that notes what is done to it, so that others' conversions can be streamed.

Code that slices, joins, transposes, reshapes or casts one gets another, and nothing is read. The
result's recipe then gives any box of it from the boxes of the stored tensors that lie behind it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardkeep.common import devices, tensor_bytes, torch_private
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import Shape
from shardkeep.errors import UnsupportedStateError
from shardkeep.formats import trees
from shardkeep.launch._core import view_expressions
from shardkeep.launch._core.view_expressions import Reader, ViewExpression


class LazyTensor(torch.Tensor):
    """It passes for a contiguous tensor on the host."""

    recipe: ViewExpression
    reader: Reader

    @staticmethod
    def __new__(cls: type[LazyTensor], recipe: ViewExpression, reader: Reader) -> LazyTensor:
        made: LazyTensor = torch_private.without_memory(
            cls, recipe.shape, recipe.dtype, devices.HOST
        )
        made.recipe, made.reader = recipe, reader
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self.recipe.dtype}, {self.recipe.shape})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})


def of(stored: StoredTensor, reader: Reader) -> LazyTensor:
    dtype = tensor_bytes.dtype_of(stored.dtype)
    return LazyTensor(view_expressions.AsStored(dtype, stored.shape, stored), reader)


def recipe_of(tensor: torch.Tensor) -> ViewExpression:
    """Of a deferred tensor, or a real one."""
    if isinstance(tensor, LazyTensor):
        return tensor.recipe
    return view_expressions.Computed(tensor.dtype, tuple(tensor.shape), tensor.detach)


def _cast(inner: ViewExpression, dtype: torch.dtype) -> ViewExpression:
    return inner if inner.dtype == dtype else view_expressions.Converted(dtype, inner.shape, inner)


def _reshaped(inner: ViewExpression, shape: Sequence[int]) -> ViewExpression:
    same = inner.shape == tuple(shape)
    return inner if same else view_expressions.Reshaped(inner.dtype, tuple(shape), inner)


def _sliced(inner: ViewExpression, dim: int, start: int, length: int) -> ViewExpression:
    dim %= len(inner.shape)
    shape = (*inner.shape[:dim], length, *inner.shape[dim + 1 :])
    return (
        inner
        if shape == inner.shape
        else view_expressions.Sliced(inner.dtype, shape, inner, dim, start)
    )


# A rule is given the operation's result on the meta device, and then its arguments.


def _same_elements(like: torch.Tensor, tensor: LazyTensor, *_: Any, **__: Any) -> ViewExpression:
    return _reshaped(_cast(tensor.recipe, like.dtype), like.shape)


def _view(like: torch.Tensor, tensor: LazyTensor, *_: Any) -> ViewExpression | None:
    return _same_elements(like, tensor) if like.dtype == tensor.dtype else None


def _slice(
    like: torch.Tensor,
    tensor: LazyTensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> ViewExpression | None:
    first = slice(start, end).indices(tensor.shape[dim])[0]
    return _sliced(tensor.recipe, dim, first, like.shape[dim]) if step == 1 else None


def _select(like: torch.Tensor, tensor: LazyTensor, dim: int, index: int) -> ViewExpression:
    return _reshaped(_sliced(tensor.recipe, dim, index % tensor.shape[dim], 1), like.shape)


def _unbind(like: Sequence[torch.Tensor], tensor: LazyTensor, dim: int = 0) -> list[ViewExpression]:
    return [_select(it, tensor, dim, index) for index, it in enumerate(like)]


def _split(
    like: Sequence[torch.Tensor], tensor: LazyTensor, _: Any, dim: int = 0
) -> list[ViewExpression]:
    lengths = [it.shape[dim] for it in like]
    stretches = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    return [_sliced(tensor.recipe, dim, start, length) for start, length in stretches]


def _permute(like: torch.Tensor, tensor: LazyTensor, dims: Sequence[int]) -> ViewExpression:
    order = tuple(d % like.ndim for d in dims)
    return view_expressions.Permuted(like.dtype, tuple(like.shape), tensor.recipe, order)


def _transpose(
    like: torch.Tensor, tensor: LazyTensor, one: int = 0, two: int = -1
) -> ViewExpression:
    dims = list(range(like.ndim))
    if dims:
        dims[one], dims[two] = dims[two], dims[one]
    return _permute(like, tensor, dims)


def _cat(like: torch.Tensor, tensors: Sequence[torch.Tensor], dim: int = 0) -> ViewExpression:
    parts = tuple(_cast(recipe_of(it), like.dtype) for it in tensors if it.numel())
    return view_expressions.Concatenated(like.dtype, tuple(like.shape), parts, dim % like.ndim)


def _stack(like: torch.Tensor, tensors: Sequence[torch.Tensor], dim: int = 0) -> ViewExpression:
    return _cat(like, [it.unsqueeze(dim) for it in tensors], dim)


def _zeros(like: torch.Tensor, *_: Any, **__: Any) -> ViewExpression:
    """Padding takes its dtype from a tensor, and needs none of its values."""
    return recipe_of(torch.zeros((), dtype=like.dtype, device=devices.HOST).expand(like.shape))


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "clone", "detach", "_to_copy"), _same_elements),
    **dict.fromkeys(("squeeze", "unsqueeze", "view", "_unsafe_view"), _view),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("t", "transpose"), _transpose),
    "slice": _slice,
    "select": _select,
    "unbind": _unbind,
    "permute": _permute,
    "cat": _cat,
    "stack": _stack,
    "new_zeros": _zeros,
}


def _hollow(it: Any) -> Any:
    if isinstance(it, torch.Tensor):
        return torch.empty(it.shape, dtype=it.dtype, device="meta")
    return torch.device("meta") if isinstance(it, torch.device) else it


def _real(it: Any) -> Any:
    return it.reader.read(it.recipe) if isinstance(it, LazyTensor) else it


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.overloadpacket.__name__
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    reader = next(it.reader for _, it in trees.leaves((args, kwargs)) if isinstance(it, LazyTensor))

    def call(change: Callable[[Any], Any]) -> Any:
        return func(*trees.mapped(args, change), **trees.mapped(kwargs, change))

    if name == "equal" and args[0].dtype == args[1].dtype:
        return reader.are_equal(*map(recipe_of, args))
    if torch_private.changes_an_argument(func):
        if isinstance(kwargs.get("out", args[0]), LazyTensor):
            raise UnsupportedStateError(f"A conversion changes a stored tensor in place: {name}.")
        return call(_real)
    try:
        like = call(_hollow)
    except (RuntimeError, NotImplementedError):
        if name in _RULES:
            raise
        return call(_real)  # The result's shape, or the result itself, depends on the values.
    is_one = isinstance(like, torch.Tensor)
    if not is_one and not isinstance(like, list | tuple):
        return call(_real)

    def computed(index: int | None, dtype: torch.dtype, shape: Shape) -> ViewExpression:
        return view_expressions.Computed(dtype, shape, functools.partial(compute, index))

    def compute(index: int | None) -> Any:
        return call(_real) if index is None else call(_real)[index]

    made = _RULES[name](like, *args, **kwargs) if name in _RULES else None
    if is_one:
        return LazyTensor(made or computed(None, like.dtype, tuple(like.shape)), reader)
    made = made or [computed(at, it.dtype, tuple(it.shape)) for at, it in enumerate(like)]
    return type(like)(LazyTensor(it, reader) for it in made)
