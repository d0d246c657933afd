"""Any box of a lazy tensor is that box of what torch computes, from few stored elements."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkeep import UnsupportedStateError
from shardkeep.common import boxes
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import Box
from shardkeep.launch._core import lazy_tensors, view_expressions

pytestmark = pytest.mark.host


class Source:
    def __init__(self, step_bytes=view_expressions.STEP_BYTES):
        self.reader, self.elements = view_expressions.Reader(step_bytes), 0

    def fill(self, reads):
        for tensor, box, target in reads:
            assert target.dtype == tensor.dtype
            target.copy_(tensor[boxes.slices(box)])
            self.elements += box.volume

    def defer(self, tensor):
        name = str(tensor.dtype).removeprefix("torch.")
        return lazy_tensors.of(
            StoredTensor(name, tuple(tensor.shape), tensor), self.fill, self.reader
        )


def operations(shape):
    """Those that fit a tensor of this shape."""
    count = math.prod(shape)
    divisors = st.sampled_from([n for n in range(1, count + 1) if count % n == 0])
    general = [
        divisors.map(lambda n: lambda t: t.reshape(n, -1)),
        divisors.map(lambda n: lambda t: t.reshape(math.gcd(n, 6), 1, -1, n // math.gcd(n, 6))),
        st.integers(-1, len(shape)).map(lambda d: lambda t: torch.stack([t, -t], d)),
        st.sampled_from([torch.squeeze, torch.flatten, lambda t: t.bfloat16().float()]),
    ]
    if not shape:
        return st.one_of(general)
    dims = st.integers(-len(shape), len(shape) - 1)
    return st.one_of(
        *general,
        st.permutations(range(len(shape))).map(lambda order: lambda t: t.permute(order)),
        st.tuples(dims, dims).map(lambda pair: lambda t: t.transpose(*pair).contiguous()),
        dims.map(lambda d: lambda t: torch.cat([t, torch.ones(t.shape), t.chunk(2, d)[-1]], d)),
        dims.map(lambda d: lambda t: torch.cat([t, t.new_zeros(t.shape)], d)),
        dims.map(lambda d: lambda t: t.unbind(d)[-1]),
        dims.map(lambda d: lambda t: t.select(d, -1)),
        dims.map(lambda d: lambda t: t.sort(d, descending=True)[0]),
        st.sampled_from([lambda t: t[-2:], lambda t: t[::2], lambda t: t[[0, -1]]]),
    )


@settings(max_examples=300)
@given(st.data(), st.lists(st.integers(1, 6), max_size=3), st.sampled_from([8, 1 << 20]))
def test_any_box_of_any_chain_of_operations_is_what_torch_gives(data, shape, step_bytes):
    source = Source(step_bytes)
    real = torch.arange(math.prod(shape)).reshape(shape) * 1.001
    lazy = source.defer(real)
    for _ in range(data.draw(st.integers(1, 4))):
        operation = data.draw(operations(tuple(real.shape)))
        real, lazy = operation(real), operation(lazy)
    assert source.elements == 0
    offset = tuple(data.draw(st.integers(0, n - 1)) for n in real.shape)
    size = (data.draw(st.integers(1, n - at)) for n, at in zip(real.shape, offset, strict=True))
    box = Box(offset, tuple(size))
    assert torch.equal(source.reader.read(lazy.expression, box), real[boxes.slices(box)])


@pytest.mark.parametrize(
    "convert",
    [
        lambda t: torch.cat([torch.stack(t.chunk(4)), torch.stack(t.chunk(4))], 1),
        lambda t: t.view(4, 2, 2, 6).transpose(1, 2).reshape(16, 6),
        lambda t: t.t().contiguous().to(torch.bfloat16),
    ],
    ids=["experts", "rope", "transposed"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_half_of_a_converted_tensor_takes_no_more_stored_elements_than_it_has(convert, mode):
    source, real = Source(), torch.randn(16, 6)
    with mode():
        lazy = convert(source.defer(real))
    half = boxes.split(boxes.whole(lazy.shape), 2)[1]
    assert torch.equal(source.reader.read(lazy.expression, half), convert(real)[boxes.slices(half)])
    assert source.elements == half.volume


def test_what_needs_the_values_reads_them_and_a_change_in_place_is_refused():
    source, real = Source(), torch.randn(4, 3)
    lazy = source.defer(real)
    assert torch.equal(lazy, lazy.clone())
    assert source.elements == 0
    assert torch.equal(lazy, source.defer(real.clone()))
    assert not torch.equal(lazy, source.defer(real.flip(0)))
    assert torch.equal(lazy[real > 0], real[real > 0])
    assert lazy[1, 2].item() == real[1, 2].item()
    assert torch.equal(torch.zeros(4, 3).copy_(lazy), real)
    with pytest.raises(UnsupportedStateError, match="in place"):
        lazy.zero_()
