"""Damaged and foreign records. The fuzz recomputes every checksum, so that it gets past them."""

import collections
import dataclasses
import datetime
import decimal
import fractions
import os
import random
import struct
import tracemalloc
import uuid
import warnings

import msgpack
import numpy as np
import pytest
import torch
import xxhash

import shardkeep
from shardkeep import CorruptCheckpointError
from shardkeep.common import records
from tests.support import faults
from tests.support.faults import Objects

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "250"))
ODD = [
    *(0, 1, -1, 2, 3, 7, 16, 255, 4096, 1 << 31, 1 << 40, (1 << 63) - 1, (1 << 64) - 1, -(1 << 63)),
    *(None, True, 0.5, float("nan"), float("inf"), "", "../../outside", "/etc", "\0", "[" * 5000),
    *("float64", "bool", "dict", "list", "optimizer", "ndarray", "int", "set", "range", "O"),
    *(
        b"",
        b"\xff" * 9,
        b"\x03",
        [],
        [[]],
        [0],
        [1 << 40],
        [1 << 20] * 3,
        [0, 1 << 62],
        {},
        {"": 0},
    ),
]


def sample(rank):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    for parameter in model.parameters():
        parameter.data.fill_(1)
        parameter.grad = torch.ones_like(parameter)
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.step()
    point = collections.namedtuple("Point", "x y")
    return {
        "model": model,
        "optimizer": optimizer,
        "rows": shardkeep.Sharded(torch.ones(2, 3), (4, 3), (2 * rank, 0)),
        "own": shardkeep.PerRank({"seen": torch.tensor([rank]), "position": rank}),
        "differs": torch.tensor(rank),
        "mixed": {(1, "a"): np.arange(3), 2: point(torch.ones(0, 2), [torch.ones(1)])},
        "containers": [
            {1, 2},
            frozenset("a"),
            collections.Counter("ab"),
            collections.deque([1], 3),
        ],
        "numbers": [1 << 70, 1j, decimal.Decimal(1), fractions.Fraction(1, 3), range(3)],
        "arrays": [np.array(["a"]), np.float32(1), np.zeros(2, "i1,f4"), bytearray(b"a")],
        "others": [torch.int8, torch.Size([1]), torch.device("cpu"), uuid.UUID(int=1)],
        "times": [
            datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc),
            datetime.timedelta(1),
        ],
        "generator": np.random.default_rng(0),
    }


def unpack(data):
    return msgpack.unpackb(data, strict_map_key=False)


def seal(body):
    return body + b"\xcf" + struct.pack(">Q", xxhash.xxh3_64_intdigest(body))


@dataclasses.dataclass
class Parts:
    """A checkpoint taken apart by the format's rules, without the package's own parser."""

    commit: bytes
    manifest: bytes
    indexes: list
    leaves: list

    @classmethod
    def of(cls, files):
        parts = cls(files["commit.msgpack"][:-9], files["manifest.msgpack"][:-9], [], [])
        for rank, (sizes, index_size, _) in enumerate(unpack(parts.commit)["shards"]):
            stream = b"".join(files[f"rank-{rank:05d}-{n}.shard"] for n in range(len(sizes)))
            index = unpack(stream[-index_size:-9])
            triples = zip(*[iter(index["extents"])] * 3, strict=True)
            parts.indexes.append(index)
            parts.leaves.append({node: stream[at : at + n] for node, at, n in triples})
        return parts

    def files(self, change=lambda kind, body: body):
        """Put it together again with true checksums, after `change` has had each part."""
        manifest = seal(change("manifest", self.manifest))
        files, shards = {"manifest.msgpack": manifest}, []
        kinds = [node[2] for node in unpack(self.manifest)["nodes"]]
        for rank, (index, leaves) in enumerate(zip(self.indexes, self.leaves, strict=True)):
            data, extents = b"", []
            for node, leaf in leaves.items():
                leaf = change("value", leaf) if kinds[node] == 1 else leaf
                extents += [node, len(data), len(leaf)]
                data += leaf + bytes(-len(leaf) % 16)
            checksums = struct.pack("<Q", xxhash.xxh3_64_intdigest(data))
            index = index | {"extents": extents, "checksums": checksums}
            footer = seal(change("index", msgpack.packb(index)))
            files[f"rank-{rank:05d}-0.shard"] = data + footer
            shards.append([[len(data + footer)], len(footer), xxhash.xxh3_64_intdigest(footer)])
        commit = unpack(self.commit) | {
            "shards": shards,
            "manifest_size": len(manifest),
            "manifest_checksum": xxhash.xxh3_64_intdigest(manifest),
        }
        return files | {"commit.msgpack": seal(change("commit", msgpack.packb(commit)))}


@pytest.fixture(scope="module")
def parts():
    store = Objects({})
    faults.in_threads(
        2,
        lambda rank, group: shardkeep.save(
            sample(rank), "a", filesystem=store, process_group=group
        ),
    )
    return Parts.of({key.rpartition("/")[2]: data for key, data in store.objects.items()})


def mutated(body, chance):
    if chance.random() < 0.2:
        at = chance.randrange(len(body))
        inserted, skipped = chance.randbytes(chance.randrange(3)), chance.choice([1, 99])
        return body[:at] + inserted + body[at + skipped :]
    top, slots = [unpack(body)], []

    def visit(holder):
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            slots.append((holder, key))
            if isinstance(holder[key], list | dict):
                visit(holder[key])

    visit(top)
    (holder, key), (other, other_key) = chance.choice(slots), chance.choice(slots)
    how = chance.randrange(5)
    if how == 0 and holder is not top:
        del holder[key]
    elif how == 1:
        holder[key] = unpack(msgpack.packb(other[other_key]))
    elif how <= 3 and type(holder[key]) is int and abs(holder[key]) < 1 << 62:
        holder[key] += chance.choice([-2, -1, 1, 2, 4, 16])
    else:
        holder[key] = chance.choice(ODD)
    return msgpack.packb(top[0])


def read_every_way(files, state):
    """What came of each read. Any error but ours is raised."""
    paths = []
    store = Objects(
        {f"a/{name}": data for name, data in files.items()},
        lambda verb, path, act: paths.append(path) or act(),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = [
            faults.outcome(shardkeep.load, "a", filesystem=store),
            faults.outcome(shardkeep.verify, "a", filesystem=store),
            faults.outcome(shardkeep.restore, "a", state, strict=False, filesystem=store),
        ]
    assert all(path == "a" or (path.startswith("a/") and path.count("/") == 1) for path in paths)
    return results


def test_a_checkpoint_rebuilt_by_the_formats_rules_reads(parts):
    state = sample(0) | {"rows": torch.zeros(4, 3)}
    loaded, _, _ = results = read_every_way(parts.files(), state)
    assert not any(isinstance(result, Exception) for result in results)
    assert torch.equal(loaded["rows"], torch.ones(4, 3)) and loaded["numbers"][0] == 1 << 70


@pytest.mark.parametrize("kind", ["commit", "manifest", "index", "value"])
@pytest.mark.slow
def test_a_fuzzed_record_raises_only_our_errors(parts, kind):
    outcomes, count = collections.Counter(), []
    parts.files(lambda name, body: count.append(name) or body)
    for seed in range(ROUNDS):
        chance = random.Random(f"{kind} {seed}")
        turns = iter(range(chance.randrange(count.count(kind)), -1000, -1))

        def change(name, body, chance=chance, turns=turns):
            return mutated(body, chance) if name == kind and next(turns) == 0 else body

        try:
            results = read_every_way(parts.files(change), sample(0))
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        outcomes[type(results[0])] += 1
        # A bare CheckpointError wraps a foreign one, which is in order only from the state's code.
        assert type(results[0]) is not shardkeep.CheckpointError, f"seed {seed}"
    assert outcomes[CorruptCheckpointError] > ROUNDS / 10 and outcomes[dict] > 0


@pytest.mark.parametrize(
    "body",
    [
        b"\xdd\xff\xff\xff\xff",
        b"\xdf\xff\xff\xff\xff",
        b"\xc6\xff\xff\xff\xff",
        b"\x91" * 100_000 + b"\x00",
        b"\xdc\xff\xff" * 1000 + bytes(70_000),
        b"\xd6\xff\x00\x00\x00\x00",
        b"",
    ],
    ids=["array", "map", "bytes", "deep", "wide and deep", "extension", "empty"],
)
def test_a_small_record_that_declares_much_allocates_little(body):
    tracemalloc.start()
    try:
        with pytest.raises(CorruptCheckpointError):
            records.decode_commit(seal(body), "record")
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_every_flipped_bit_of_a_commit_record_is_noticed(parts):
    record = seal(parts.commit)
    for bit in range(8 * len(record)):
        damaged = bytearray(record)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(CorruptCheckpointError):
            records.decode_commit(bytes(damaged), "record")


def test_a_newer_format_is_refused_as_newer_and_never_passed_over(tmp_path):
    faults.run_job(tmp_path, [1, 2])
    file = next(tmp_path.glob("step-00000002*/commit.msgpack"))
    file.write_bytes(seal(msgpack.packb({"record": "commit", "format": 4})))
    with pytest.raises(shardkeep.NewerFormatError, match="Upgrade"):
        faults.restored(tmp_path)


@pytest.mark.parametrize(
    "wrong",
    [
        *({"gaps": gaps} for gaps in (1, ["ab"], [[None, None]], [[1, "a"]], [["a"]])),
        *({"damaged": names} for names in (None, "a", [1])),
        *({"rules": rules} for rules in ([], [0, None, None], [None, True, None], "abc")),
        *({"rules": [1, 1, best]} for best in (["a", "low", 1], [1, "min", 1], ["a", "min", 0])),
    ],
)
def test_malformed_facts_about_the_line_are_damage(parts, wrong):
    with pytest.raises(CorruptCheckpointError):
        records.decode_commit(seal(msgpack.packb(unpack(parts.commit) | wrong)), "record")


@pytest.mark.parametrize("turns", [1, [[0]], [[-1, []]], [[0, [[1, 2]]]]])
def test_a_claim_with_malformed_turns_is_damaged(turns):
    claim = {"record": "claim", "format": 1, "host": "", "pid": 1, "created": 0.0, "fixed": False}
    assert records.decode_claim(seal(msgpack.packb(claim)), "claim").branch_points == ()
    with pytest.raises(CorruptCheckpointError):
        records.decode_claim(seal(msgpack.packb(claim | {"turns": turns})), "claim")
