"""Many objects that share one large part cost what they would apart, even if none is read."""

import numpy as np
import pytest
import torch

import shardkeep
from shardkeep import UnsupportedStateError
from shardkeep.formats import limits
from tests.formats import capped
from tests.formats.crafted import pickled, put, torch_zip

TIMES = 100_000
WIDE = dict.fromkeys(map(str, range(50_000)))


def named(name):
    return b"c" + "\n".join(name.rsplit(".", 1)).encode() + b"\n"


def many(function, args, state=b"N"):
    """Calls of one function on the same arguments, whose results all get the same state."""
    shared = b"".join(
        it + b"r" + (200_000 + n).to_bytes(4, "little")
        for n, it in enumerate([function, args, state])
    )
    first, second, third = (b"j" + (200_000 + n).to_bytes(4, "little") for n in range(3))
    one = first + second + b"R" + (b"" if state == b"N" else third + b"b")
    return torch_zip(shared + b"(" + one * TIMES + b"l")


def records():
    dtype = np.dtype("i1")
    for count in (16, 64):
        dtype = np.dtype([(str(n), dtype) for n in range(count)])
    return dtype


def subclass(state):
    return b"(" + named("a.rebuild") + named("a.Kind") + b")" + pickled(state) + b"t"


FILES = {
    "text for bytes": lambda: many(named("datetime.date"), pickled(("é" * 2**22,))),
    "too many fields": lambda: many(named("builtins.range"), pickled(([0] * 4000 + [1j],))),
    "nested dtype": lambda: many(named("numpy.core.multiarray.scalar"), pickled((records(), b"1"))),
    "long name": lambda: many(named("a" * 2**23 + ".b." + "_" * 2**23), b")"),
    "copied dict": lambda: many(
        named("copyreg._reconstructor"), b"(" + named("os.Kind") + b"N" + pickled(WIDE) + b"t"
    ),
    "attributes of a subclass": lambda: many(
        named("torch._tensor._rebuild_from_type_v2"), subclass(WIDE)
    ),
    "arguments of a deque": lambda: many(named("collections.deque"), pickled((None,) * 200_000)),
    "attributes of a module": lambda: many(
        named("a.Net"), b")", pickled(WIDE | {"_parameters": {}, "_buffers": {}, "_modules": {}})
    ),
}


@pytest.mark.parametrize("case", FILES)
def test_objects_that_share_too_much_are_refused(child, tmp_path, case):
    kind, message = child.run(capped.outcome, "verify", put(FILES[case](), tmp_path / "a.pt"))
    assert kind is UnsupportedStateError and "past the limit" in message


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_arrays_of_any_size_are_within_the_limits(tmp_path, monkeypatch, protocol):
    monkeypatch.setattr(limits, "TEXT", limits.TEXT._replace(base=1000))
    monkeypatch.setattr(limits, "STEPS", limits.STEPS._replace(base=1000))
    frames = np.arange(1 << 18).astype(np.uint8) // 2
    frames[0] = 255
    losses = list(np.arange(2000.0))
    torch.save([frames, losses], tmp_path / "a.pt", pickle_protocol=protocol)
    found = shardkeep.load(tmp_path / "a.pt")
    assert torch.equal(found[0], torch.from_numpy(frames)) and found[1] == losses
