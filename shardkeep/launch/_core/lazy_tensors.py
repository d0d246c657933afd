"""A tensor that records operations, so that another library's weight conversions can be streamed.

Slicing, joining, transposing, reshaping or casting a lazy tensor gives another one, and reads
nothing. The result's view expression can then produce any box of it from the stored tensors.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardkeep.common import devices, tensor_bytes, torch_private
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import Fill
from shardkeep.errors import UnsupportedStateError
from shardkeep.formats import trees
from shardkeep.formats.trees import AnyTensor
from shardkeep.launch._core import view_expressions
from shardkeep.launch._core.view_expressions import Reader, ViewExpression


class LazyTensor(torch.Tensor):
    """It appears to be a contiguous CPU tensor, but has no memory."""

    expression: ViewExpression
    reader: Reader

    @staticmethod
    def __new__(cls: type[LazyTensor], expression: ViewExpression, reader: Reader) -> LazyTensor:
        made: LazyTensor = torch_private.without_memory(
            cls, expression.shape, expression.dtype, devices.HOST
        )
        made.expression, made.reader = expression, reader
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({self.expression.dtype}, {self.expression.shape})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(func, args, kwargs or {})


def of(stored: StoredTensor, fill: Fill, reader: Reader) -> LazyTensor:
    dtype = tensor_bytes.dtype_of(stored.dtype)
    return LazyTensor(view_expressions.AsStored(dtype, stored.shape, stored, fill), reader)


def as_stored(tensors: dict[str, torch.Tensor]) -> dict[str, AnyTensor]:
    """The tensors as a writer takes them. Their handles are for `Reader.fill`."""
    return {
        name: StoredTensor(trees.dtype_name(it), tuple(it.shape), expression_of(it))
        for name, it in tensors.items()
    }


def plus_product(tensor: Any, left: torch.Tensor, right: torch.Tensor, scale: float) -> LazyTensor:
    """A lazy `tensor + scale * left @ right`, of a lazy matrix."""
    inner, rows, columns = map(expression_of, (tensor, left, right))
    total = view_expressions.PlusProduct(inner.dtype, inner.shape, inner, rows, columns, scale)
    return LazyTensor(total, tensor.reader)


def computed(like: Any, compute: Callable[[], torch.Tensor]) -> LazyTensor:
    """A lazy tensor like another one, whose values `compute` returns whole."""
    return LazyTensor(_computed(like, compute), like.reader)


def expression_of(tensor: torch.Tensor) -> ViewExpression:
    """The expression of a lazy tensor, or one that wraps a real tensor."""
    if isinstance(tensor, LazyTensor):
        return tensor.expression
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


# Each rule below gives the view expression for one operation, or None if it has none. It takes the
# operation's result on the meta device, `like`, and then the operation's own arguments.


def _same_elements(like: torch.Tensor, tensor: LazyTensor, *_: Any, **__: Any) -> ViewExpression:
    return _reshaped(_cast(tensor.expression, like.dtype), like.shape)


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
    return _sliced(tensor.expression, dim, first, like.shape[dim]) if step == 1 else None


def _select(like: torch.Tensor, tensor: LazyTensor, dim: int, index: int) -> ViewExpression:
    return _reshaped(_sliced(tensor.expression, dim, index % tensor.shape[dim], 1), like.shape)


def _unbind(like: Sequence[torch.Tensor], tensor: LazyTensor, dim: int = 0) -> list[ViewExpression]:
    return [_select(it, tensor, dim, index) for index, it in enumerate(like)]


def _split(
    like: Sequence[torch.Tensor], tensor: LazyTensor, _: Any, dim: int = 0
) -> list[ViewExpression]:
    lengths = [it.shape[dim] for it in like]
    ranges = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    return [_sliced(tensor.expression, dim, start, length) for start, length in ranges]


def _permute(like: torch.Tensor, tensor: LazyTensor, dims: Sequence[int]) -> ViewExpression:
    order = tuple(d % like.ndim for d in dims)
    return view_expressions.Permuted(like.dtype, tuple(like.shape), tensor.expression, order)


def _transpose(
    like: torch.Tensor, tensor: LazyTensor, one: int = 0, two: int = -1
) -> ViewExpression:
    dims = list(range(like.ndim))
    if dims:
        dims[one], dims[two] = dims[two], dims[one]
    return _permute(like, tensor, dims)


def _cat(like: torch.Tensor, tensors: Sequence[torch.Tensor], dim: int = 0) -> ViewExpression:
    parts = tuple(_cast(expression_of(it), like.dtype) for it in tensors if it.numel())
    return view_expressions.Concatenated(like.dtype, tuple(like.shape), parts, dim % like.ndim)


def _stack(like: torch.Tensor, tensors: Sequence[torch.Tensor], dim: int = 0) -> ViewExpression:
    return _cat(like, [it.unsqueeze(dim) for it in tensors], dim)


def _zeros(like: torch.Tensor, *_: Any, **__: Any) -> ViewExpression:
    """Padding takes its dtype from a tensor, and needs none of its values."""
    return expression_of(torch.zeros((), dtype=like.dtype, device=devices.HOST).expand(like.shape))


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


def _on_meta(it: Any) -> Any:
    if isinstance(it, torch.Tensor):
        return torch.empty(it.shape, dtype=it.dtype, device="meta")
    return torch.device("meta") if isinstance(it, torch.device) else it


def materialized(it: Any) -> Any:
    return it.reader.read(it.expression) if isinstance(it, LazyTensor) else it


def _call(func: Any, args: Any, kwargs: dict[str, Any], convert: Callable[[Any], Any]) -> Any:
    return func(*trees.map_leaves(args, convert), **trees.map_leaves(kwargs, convert))


def _nth_result(compute: Callable[[], Any], index: int) -> Any:
    return compute()[index]


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Record an operation as a view expression, or else as a computation on the whole tensors."""
    name = func.overloadpacket.__name__
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    reader = next(it.reader for _, it in trees.leaves((args, kwargs)) if isinstance(it, LazyTensor))
    compute = functools.partial(_call, func, args, kwargs, materialized)
    if name == "equal" and args[0].dtype == args[1].dtype:
        return reader.are_equal(*map(expression_of, args))
    if torch_private.changes_an_argument(func):
        if isinstance(kwargs.get("out", args[0]), LazyTensor):
            raise UnsupportedStateError(f"A conversion changes a stored tensor in place: {name}.")
        return compute()
    try:
        like = _call(func, args, kwargs, _on_meta)
    except (RuntimeError, NotImplementedError):
        if name in _RULES:
            raise
        return compute()  # The result's shape, or the result itself, depends on the values.
    if not isinstance(like, torch.Tensor | list | tuple):
        return compute()
    recorded = _RULES[name](like, *args, **kwargs) if name in _RULES else None
    if isinstance(like, torch.Tensor):
        return LazyTensor(recorded or _computed(like, compute), reader)
    recorded = recorded or [
        _computed(it, functools.partial(_nth_result, compute, at)) for at, it in enumerate(like)
    ]
    return type(like)(LazyTensor(expression, reader) for expression in recorded)


def _computed(like: torch.Tensor, compute: Callable[[], torch.Tensor]) -> ViewExpression:
    return view_expressions.Computed(like.dtype, tuple(like.shape), compute)
