"""The scan for NaNs, against torch's own `isnan` and `isfinite`."""

import types

import numpy as np
import pytest
import torch

from shardkeep.shard_io.write.non_finite import FLOAT_TYPES, Check, Scanner


def patterns(dtype):
    """Every bit pattern of a narrow type, and the edges of a wide one."""
    real = dtype.to_real() if dtype.is_complex else dtype
    if real.itemsize == 1:
        return torch.arange(256, dtype=torch.uint8).view(real)
    if real.itemsize == 2:
        return torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(real)
    edges = torch.tensor([0.0, 1.0, torch.finfo(real).max, torch.inf, torch.nan], dtype=real)
    bits = torch.cat([edges, -edges]).view(torch.int32 if real.itemsize == 4 else torch.int64)
    return torch.cat([bits - 1, bits, bits + 1]).view(real)


@pytest.mark.parametrize("name", sorted(it for it in FLOAT_TYPES if hasattr(torch, it)))
def test_each_bit_pattern_is_judged_as_torch_judges_it(name):
    values = patterns(getattr(torch, name))
    wide = values.double()
    if len(values) > 1000:  # Those near the largest numbers, and a sample of the rest.
        keep = ~wide.isfinite() | (wide.abs() > 6e4) & (wide.abs() < 7e4) | (wide.abs() > 1e38)
        keep[::97] = True
        values, wide = values[keep], wide[keep]
    rows = values.view(torch.uint8).reshape(len(values), -1).numpy()
    assert [Check(name, False).fails(row) for row in rows] == wide.isnan().tolist()
    assert [Check(name, True).fails(row) for row in rows] == (~wide.isfinite()).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_the_entries_found_do_not_depend_on_how_a_shard_is_cut(seed):
    random = np.random.default_rng(seed)
    data, extents, checks, expected = bytearray(), [], {}, set()
    for entry in random.permutation(30).tolist():
        name = random.choice(["float32", "bfloat16", "float64", "float16"])
        tensor = torch.from_numpy(random.normal(size=random.integers(1, 90))).to(
            getattr(torch, name)
        )
        tensor[random.integers(len(tensor))] = random.choice([1, 1, np.nan, np.inf, -np.inf])
        if kind := random.choice(["parameter", "moment", ""]):
            checks[entry] = Check(name, counts_infinity=kind == "parameter")
            if tensor.isnan().any() or (kind == "parameter" and tensor.isinf().any()):
                expected.add(entry)
        extents.append((entry, len(data), tensor.nbytes))
        data += tensor.view(torch.uint8).numpy().tobytes() + bytes(-tensor.nbytes % 16)
    by_dtype = {
        dtype: np.array([entry for entry, it in checks.items() if it.dtype == dtype])
        for dtype, _ in checks.values()
    }
    watched = types.SimpleNamespace(checks=checks, entries_by_dtype=by_dtype)
    scanner = Scanner(watched, tuple(np.array(extents).T))
    size = 16 << seed % 10
    pieces = ((memoryview(data)[at : at + size], at) for at in range(0, len(data), size))
    assert {entry for piece in pieces for entry in scanner.scan(*piece)} == expected != set()
