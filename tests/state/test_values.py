"""Plain values come back with their types, and nothing else is let in."""

import argparse
import dataclasses
import datetime as dt
import enum
import itertools
import pathlib
import random
import re
import struct
import threading
import types
import typing
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

import shardkeep
from harness import gpu
from shardkeep import CheckpointWarning, CorruptCheckpointError, UnsupportedStateError
from shardkeep.common.records import pack
from shardkeep.state.values import decoding
from tests.support.same import assert_same

QUICK = settings(max_examples=60)


class Phase(enum.Enum):
    WARM = "warm"
    DECAY = ("decay", 2)


class Mode(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(typing.NamedTuple):
    x: object
    y: object


@dataclasses.dataclass
class Config:
    rate: object = 0.1
    tags: object = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


CLASSES = [Phase.WARM, Mode.READ, Point(0, 0), Config(), Frozen(0)]
NAN = struct.unpack("<d", struct.pack("<Q", 0xFFF8_0000_0000_0123))[0]
VALUES = [
    *(None, True, 0, -(2**63) - 1, 2**64, 7**400, -0.0, NAN, float("inf"), complex(NAN, -0.0)),
    *("", "é\0\udc80", b"\xff", bytearray(b"ab"), [], (), {}, set(), frozenset({1, "a"})),
    *({1: "int", "1": "str", 1.5: 0, None: 1, (1, (2,)): 2, b"k": 3, 2**70: 4, False: 5},),
    *(OrderedDict(b=1, a=2), Counter({3: 2, 7: 0}), defaultdict(list, a=[1]), deque([1], 4)),
    *(np.float32(1.5), np.int8(-3), np.bool_(True), np.str_("s")),
    *(np.arange(6).reshape(2, 3).T, np.arange(4)[::-1], np.array(2.5), np.zeros((0, 2))),
    *(np.array(["a", "bc"]), np.arange(3, dtype=">i4"), np.ones(2, "i2,f8")),
    *(np.datetime64("2024-02-29"), np.array([1, 2], "m8[s]")),
    *(torch.bfloat16, torch.device("cuda", 3), torch.Size([2, 3]), range(1, 9, 2)),
    *(pathlib.Path("/a/b"), pathlib.PureWindowsPath("c:/x"), Decimal("1.10"), Fraction(1, 3)),
    *(dt.date(2024, 2, 29), dt.time(1, 2, 3, 4), dt.timedelta(-1, 2, 3), uuid.UUID(int=5)),
    *(dt.datetime(2024, 1, 2, 3, tzinfo=dt.timezone(dt.timedelta(hours=-3), "west")),),
    *(argparse.Namespace(rate=0.1, sizes=[1]), types.SimpleNamespace(a=(1,))),
    *(Phase.DECAY, Mode.READ | Mode.WRITE, Point(1, [2]), Config(0.5, ["x"]), Frozen((1,))),
    *({Phase.WARM: 1, Frozen(2): 2, Point(1, 2): 3}, {i: i for i in range(2000)}),
    *(Point(torch.ones(2), Config(torch.zeros(1))), deque([torch.ones(1)], 2)),
]


def test_every_kind_of_value_comes_back_with_its_type_and_bits(tmp_path):
    shardkeep.save({**dict(enumerate(VALUES)), "all": VALUES, "classes": CLASSES}, tmp_path)
    state = {**dict.fromkeys(range(len(VALUES))), "all": None, "classes": CLASSES.copy()}
    shardkeep.restore(tmp_path, state)
    for i, value in enumerate(VALUES):
        assert_same(state[i], value, repr(value))
        assert repr(state[i]) == repr(value) or isinstance(value, frozenset)
    assert_same(state["all"], VALUES)


def test_an_export_of_every_kind_opens_with_weights_only(tmp_path):
    plain = {
        "array": (np.arange(3), torch.arange(3)),
        "scalar": (np.float32(1.5), 1.5),
        "path": (pathlib.Path("/a"), "/a"),
        "date": (dt.date(2024, 2, 29), "2024-02-29"),
        "enum": (Phase.WARM, "warm"),
        "point": (Point(1, 2), (1, 2)),
        "config": (Config(), {"rate": 0.1, "tags": []}),
        "args": (argparse.Namespace(a=1), {"a": 1}),
        "deque": (deque([1], 3), [1]),
        "counter": (Counter({3: 1}), Counter({3: 1})),
        "size": (torch.Size([2]), torch.Size([2])),
    }
    state = {"all": VALUES, "plain": {key: pair[0] for key, pair in plain.items()}}
    shardkeep.save(state, tmp_path / "saved")
    shardkeep.export(tmp_path / "saved", tmp_path / "file.pt")
    loaded = torch.load(tmp_path / "file.pt", weights_only=True)
    assert_same(loaded["plain"], {key: pair[1] for key, pair in plain.items()})
    assert_same(shardkeep.load(tmp_path / "saved"), loaded)


keys = st.one_of(
    st.text(max_size=3),
    st.integers(),
    st.none(),
    st.binary(max_size=2),
    st.floats(allow_nan=False),
    st.tuples(st.integers(), st.text(max_size=1)),
    st.sampled_from(Phase),
)
numeric = st.sampled_from(["?", "u1", "i2", "u4", "i8", "f2", "f4", "f8", "c8"])
shapes = st_numpy.array_shapes(min_dims=0, min_side=0, max_side=3)
leaves = st.one_of(
    keys,
    st.booleans(),
    st.floats(),
    st.complex_numbers(),
    st.integers(-(2**200), 2**200),
    st.datetimes(),
    st.timedeltas(),
    st.frozensets(keys, max_size=3),
    st_numpy.arrays(numeric | st.sampled_from(["U2", "S3", ">f4", "M8[s]"]), shapes),
    st_numpy.arrays(numeric, shapes).map(torch.from_numpy),
    numeric.map(np.dtype).flatmap(st_numpy.from_dtype),
)


def containers(inside):
    lists, dicts = st.lists(inside, max_size=4), st.dictionaries(keys, inside, max_size=4)
    return st.one_of(
        lists,
        lists.map(tuple),
        lists.map(deque),
        dicts,
        dicts.map(OrderedDict),
        dicts.map(lambda items: defaultdict(int, items)),
        st.builds(Point, inside, inside),
        st.builds(Config, inside, inside),
        st.builds(Frozen, inside),
    )


trees = st.recursive(leaves, containers, max_leaves=12)


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@QUICK
@given(saved=trees, other=trees)
def test_any_tree_comes_back_over_any_other(saved, other):
    path = f"memory://values/{uuid.uuid4().hex}"
    shardkeep.save({"bare": saved, "held": Holder(saved)}, path)
    state = {"bare": None, "held": Holder(other), "classes": CLASSES}
    with pytest.warns(CheckpointWarning, match="Missing from step 0: classes. The rest"):
        shardkeep.restore(path, state, strict=False)
    assert_same(state["bare"], saved)
    assert_same(state["held"].value, saved)


TAGS = ["int", "enum", "set", "dict", "deque", "dataclass", "namedtuple", *decoding._CODECS]
nonsense = st.recursive(
    st.one_of(st.none(), st.integers(0, 9), st.binary(max_size=4), st.sampled_from([*TAGS, "O"])),
    lambda inside: st.lists(inside, max_size=3) | st.tuples(st.sampled_from(TAGS), inside),
    max_leaves=6,
)


@settings(QUICK, max_examples=400)
@given(nonsense, st.sampled_from([None, {}]))
def test_meaningless_bytes_give_a_value_or_are_called_damage(data, classes):
    try:
        decoding.loads(pack(data), decoding.Decoder(classes))
    except CorruptCheckpointError as error:
        assert "damaged" in str(error)
    except UnsupportedStateError as error:  # Any word may name something on another host.
        assert re.search("the device|the time zone|no constant|NumPy's dtype", str(error))


def test_a_class_that_the_state_lacks_is_never_imported_and_its_value_is_plain_data(tmp_path):
    shardkeep.save({"config": Config(0.5), "phase": Phase.WARM, "point": Point(1, 2)}, tmp_path)
    state = dict.fromkeys(["config", "phase", "point"])
    with pytest.warns(CheckpointWarning, match=r"config \(Config\), phase \(Phase\), point"):
        shardkeep.restore(tmp_path, state, strict=False)
    assert_same(state, {"config": {"rate": 0.5, "tags": []}, "phase": "warm", "point": (1, 2)})


def test_classes_of_one_name_are_told_apart_by_their_fields_or_not_at_all(tmp_path):
    model, data, twin = (dataclasses.make_dataclass("Config", [f]) for f in ("a", "b", "b"))
    one, two = enum.Enum("Kind", {"A": 1, "B": 2}), enum.Enum("Kind", {"A": "a", "B": "b"})
    saved = {"all": (model(1), data(2), one.B, two.B)}
    shardkeep.save(saved, tmp_path)
    state = {"all": (model(0), data(0), one.A, two.A)}
    shardkeep.restore(tmp_path, state)
    assert_same(state, saved)
    with pytest.raises(shardkeep.StateMismatchError, match=r"plain data.*all \(Config\)"):
        shardkeep.restore(tmp_path, {"all": (*state["all"], twin(0))})


def test_a_member_of_an_enum_of_dataclasses_is_replaced_and_never_changed(tmp_path):
    @dataclasses.dataclass
    class Width:
        width: int

    class Size(Width, enum.Enum):
        SMALL = 1
        LARGE = 2

    shardkeep.save({"size": Size.LARGE}, tmp_path)
    state = {"size": Size.SMALL}
    shardkeep.restore(tmp_path, state)
    assert state["size"] is Size.LARGE and Size.SMALL.width == 1


def test_a_defaultdict_keeps_the_live_ones_factory(tmp_path):
    def make():
        return {"zeros": defaultdict(lambda: 0), "ones": defaultdict(lambda: 1)}

    saved, state = make(), make()
    saved["ones"]["k"] += 1
    shardkeep.save(saved, tmp_path)
    shardkeep.restore(tmp_path, state)
    assert (state["ones"]["k"], state["ones"]["new"], state["zeros"]["new"]) == (2, 1, 0)


def test_a_dataclass_keeps_a_field_that_is_newer_than_the_checkpoint(tmp_path):
    old = dataclasses.make_dataclass("Config", ["rate"])
    new = dataclasses.make_dataclass("Config", ["rate", "depth"])
    shardkeep.save({"config": old(0.5)}, tmp_path)
    config = new(0.1, 12)
    shardkeep.restore(tmp_path, {"config": config})
    assert config == new(0.5, 12)


def test_a_newer_setting_keeps_its_present_value_and_not_its_default(tmp_path):
    old = dataclasses.make_dataclass("Config", ["rate"])
    new = dataclasses.make_dataclass("Config", ["rate", ("depth", int, 1)])
    shardkeep.save({"config": [old(0.5)], "args": argparse.Namespace(rate=0.5)}, tmp_path)
    config, args = new(0.1, 12), argparse.Namespace(rate=0.1, depth=12)
    shardkeep.restore(tmp_path, {"config": [config], "args": args})
    assert vars(config) == vars(args) == {"rate": 0.5, "depth": 12}


def test_what_is_in_the_state_twice_stays_one_object(tmp_path):
    def make(seed):
        generator, log = torch.Generator().manual_seed(seed), [[seed], np.full(2, seed)]
        return {"generator": generator, "log": log, "config": Config(generator, log)}

    state = make(0)
    shardkeep.save(make(1), tmp_path)
    shardkeep.restore(tmp_path, state)
    assert state["config"].rate is state["generator"] and state["config"].tags is state["log"]
    assert_same([state["generator"].initial_seed(), state["log"]], [1, make(1)["log"]])


def test_the_version_of_torch_is_stored_as_a_str(tmp_path):
    shardkeep.save({"torch": torch.__version__}, tmp_path)
    assert_same(shardkeep.load(tmp_path), {"torch": str(torch.__version__)})


@pytest.mark.parametrize("kind", [dict.fromkeys, set])
def test_keys_that_become_one_in_an_export_are_a_warning(kind, tmp_path):
    shardkeep.save({"seen": kind([pathlib.Path("a"), "a"])}, tmp_path)
    with pytest.warns(CheckpointWarning, match="only the last item is kept: 'a' in seen"):
        shardkeep.load(tmp_path)


def test_the_callers_own_references_to_mutable_values_see_the_restore(tmp_path):
    def make(n):
        arrays = [np.full(3, n), np.full(2000, n), np.array([str(n)])]
        return [[n], {"k": n}, {n}, deque([n], 5), Config(n), bytearray([n]), *arrays]

    wraps = [
        lambda x: x,
        lambda x: (x,),
        lambda x: {"in": [Frozen(x)]},
        lambda x: [torch.ones(1), x],
    ]
    for wrap in wraps:
        shardkeep.save(dict(enumerate(map(wrap, make(7)))), tmp_path)
        mine = make(1)
        shardkeep.restore(tmp_path, dict(enumerate(map(wrap, mine))))
        assert_same(mine, make(7))


def test_values_that_are_one_object_here_but_were_two_are_not_mixed_up(tmp_path):
    saved = {"a": [1], "b": [2], "c": np.arange(3), "d": np.ones(3, int), "e": np.arange(5, 7)}
    shardkeep.save(saved, tmp_path)
    one, array = [], np.zeros(3, int)
    state = {"a": one, "b": one, "c": array, "d": array, "e": array[1:]}
    shardkeep.restore(tmp_path, state)
    assert_same(state, saved)


def test_generators_are_restored_in_place_wherever_they_are(tmp_path):
    def make(seed):
        numpy = np.random.default_rng(seed), np.random.RandomState(seed)
        device = "cuda" if gpu.KIND == "real" else "cpu"
        return torch.Generator(device).manual_seed(seed), random.Random(seed), *numpy

    def draw(generators):
        first, *others = generators
        return torch.rand(1, generator=first).item(), *(other.random() for other in others)

    first, second = make(0), make(1)
    draw(first)
    shardkeep.save({"generators": first}, tmp_path)
    shardkeep.restore(tmp_path, {"generators": second})
    assert draw(second) == draw(first)


@pytest.mark.skipif(np.__version__ < "2", reason="older ones do not pickle the seed")
@pytest.mark.parametrize("seed", [7, None, np.int64(7), np.arange(3), [np.int8(1), 1 << 80]])
@pytest.mark.parametrize("save", [shardkeep.save, torch.save])
def test_a_numpy_generator_goes_on_to_spawn_the_children_that_it_would_have(seed, save, tmp_path):
    saved, live = np.random.default_rng(seed).spawn(2)[1], np.random.default_rng(0)
    saved.spawn(3)
    save({"live": saved, "absent": saved}, tmp_path / "saved")
    shardkeep.restore(tmp_path / "saved", state := {"live": live, "absent": None})
    expected = saved.spawn(1)[0].random()
    assert live.spawn(1)[0].random() == state["absent"].spawn(1)[0].random() == expected


@pytest.mark.skipif(not hasattr(np.random.Generator, "spawn"), reason="needs NumPy 1.25")
def test_a_numpy_generator_that_was_stored_without_a_seed_keeps_its_own(tmp_path):
    shardkeep.save({"live": np.random.Generator(np.random.Philox(key=1))}, tmp_path)
    shardkeep.restore(tmp_path, {"live": (live := np.random.Generator(np.random.Philox(5)))})
    assert live.bit_generator.seed_seq.entropy == 5


def cycle():
    found = {"weights": torch.ones(1)}
    found["self"] = [found]
    return found


def nested(depth):
    return next(itertools.islice(itertools.accumulate(range(999), lambda x, _: [x]), depth, None))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"k": [0, threading.Lock()]}, "bad/k/1 is a _thread.lock.*state_dict"),
        (len, "bad is a builtin_function"),
        (Config, "bad is a type"),
        (type("Odd", (list,), {})(), r"bad is a .*Odd.*`list\(x\)`"),
        (type("Name", (str,), {})("x"), "bad is a .*Name"),
        (np.array([None]), "NumPy array of objects"),
        (np.ma.array([1]), "MaskedArray"),
        ({torch.ones(1): 1}, "key or set member of type torch.Tensor"),
        (cycle(), "bad/self/0 is a dict that contains itself"),
        (nested(200), "nested more than 100 deep"),
    ],
)
def test_anything_else_is_refused_by_path_and_type_before_a_byte_is_written(
    value, message, tmp_path
):
    with pytest.raises(UnsupportedStateError, match=message):
        shardkeep.save({"good": torch.ones(1), "bad": value}, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "leaf", [1, dt.datetime(2024, 1, 1, tzinfo=dt.timezone.utc), torch.ones(1)]
)
def test_whatever_depth_is_accepted_can_be_read(leaf, tmp_path):
    outcomes = set()
    for depth in range(97, 102):
        value = leaf
        for _ in range(depth):
            value = [value]
        try:
            shardkeep.save({"deep": value}, tmp_path)
        except UnsupportedStateError:
            outcomes.add("refused")
            continue
        state = {"deep": None}
        shardkeep.restore(tmp_path, state)
        assert_same(state["deep"], value)
        outcomes.add("restored")
    assert outcomes == {"refused", "restored"}
