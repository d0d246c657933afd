"""Seeded changes to a file that keep its framing and CRCs right, so that they reach the parsers."""

import io
import json
import pickle
import pickletools
import random
import zipfile

from shardkeep.formats.unpickling.allow_list import ALLOWED
from tests.formats import capped
from tests.formats.crafted import pickled, put, safetensors, unzipped, zipped

NUMBERS = [0, 1, 2, 3, 7, -1, 255, 4000, 2**31, 2**32 - 1, 2**40, 2**61, 2**63, 2**64, 10**400]
ODD = [*NUMBERS, None, True, 0.5, float("nan"), "", "x", "..", "\ud800", "F4", [], {}, [[]], [0, 0]]
PIECES = [
    *(pickled(value) for value in [*ODD, (), (1, 1), b"x", "_metadata"]),
    *(b"c" + "\n".join(name.rsplit(".", 1)).encode() + b"\n" for name in [*ALLOWED][:16]),
    *(op.code.encode("latin1") for op in pickletools.opcodes),
    b"\x85" * 200,
    b"2\x86" * 50,
]


def of_bytes(chance, data):
    at = chance.randrange(len(data) + 1)
    width = chance.choice([1, 1, 2, 4, 8])
    number = (chance.choice(NUMBERS) % 256**width).to_bytes(width, "little")
    new = chance.choice([number, number, chance.randbytes(width), b""])
    return data[:at] if chance.random() < 0.05 else data[:at] + new + data[at + width :]


def of_pickles(chance, data):
    """Change instructions of the pickles with which `data` begins, and keep what follows."""
    file, starts = io.BytesIO(data), []
    while len(starts) == 0 or data[file.tell() :].startswith(b"\x80"):
        starts += [(at, op) for op, _, at in pickletools.genops(file)]
    ends = [at for at, _ in starts[1:]] + [file.tell()]
    pieces = [data[at:end] for (at, _), end in zip(starts, ends, strict=True)]
    # A value in place of a value, or a name in place of a name, leaves the stack in order.
    pushes = [n for n, (_, op) in enumerate(starts) if not op.stack_before and op.stack_after]
    for _ in range(chance.choice([1, 1, 2, 4])):
        at, other = chance.randrange(len(pieces)), chance.choice(pushes)
        match chance.randrange(6):
            case 0:
                pieces[at] = chance.choice([b"", pieces[at] * 2, of_bytes(chance, pieces[at])])
            case 1:
                pieces[at] += chance.choice(PIECES)
            case 2:
                pieces[other] = pieces[chance.choice(pushes)]
            case 3:
                pieces[other] = chance.choice(PIECES)
            case _:
                pieces[other] = pickle.dumps(chance.choice(ODD), 2)[2:-1].replace(b"q\0", b"")
    return b"".join(pieces) + data[file.tell() :]


def of_value(chance, value):
    if isinstance(value, str) and value.startswith("{") and chance.random() < 0.8:
        return json.dumps(of_value(chance, json.loads(value)))
    if not value or not isinstance(value, dict | list) or chance.random() < 0.1:
        return chance.choice(ODD)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.15:
        moved = value.pop(key)
        if isinstance(value, dict):
            value[str(chance.choice(ODD))] = moved
    else:
        value[key] = of_value(chance, value[key])
    return value


def of_zip(chance, data):
    records = unzipped(data)
    parsed = [name for name in records if name.endswith((".pkl", ".json"))]
    name = chance.choice(parsed if chance.random() < 0.85 else list(records))
    records[name] = of_file(chance, records[name])
    if chance.random() < 0.05:
        del records[chance.choice(list(records))]
    if chance.random() < 0.1:
        method = chance.choice([zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
        return of_bytes(chance, zipped(records, method))
    return zipped(records)


def of_file(chance, data):
    if chance.random() > 0.15:
        if data.startswith(b"PK"):
            return of_zip(chance, data)
        if data[4:9] == b"\0\0\0\0{":
            end = 8 + int.from_bytes(data[:8], "little")
            return safetensors(of_file(chance, data[8:end]), data[end:])
        if data.startswith(b"\x80"):
            return of_pickles(chance, data)
        if data.startswith(b"{"):
            return json.dumps(of_value(chance, json.loads(data))).encode()
    return of_bytes(chance, data)


def of_dcp_item(chance, files):
    """Change one item, and move it to the end of its file, since its length changes."""
    metadata = pickle.loads(files[".metadata"])
    info = chance.choice(list(metadata.storage_data.values()))
    data = files[info.relative_path]
    item = of_file(chance, data[info.offset : info.offset + info.length])
    info.offset, info.length = len(data), len(item)
    return files | {info.relative_path: data + item, ".metadata": pickle.dumps(metadata)}


def of_folder(chance, files):
    if ".metadata" in files and chance.random() < 0.4:
        return of_dcp_item(chance, files)
    name = chance.choice(list(files))
    if name.endswith(".distcp") and chance.random() < 0.8:
        name = ".metadata"
    change = of_bytes if name.endswith(".distcp") else of_file
    return files | {name: change(chance, files[name])}


def attempt(seed, path, sample):
    """Whether the mutated sample passes `verify`. Any error but our own escapes."""
    chance = random.Random(seed)
    put((of_file if isinstance(sample, bytes) else of_folder)(chance, sample), path)
    if capped.outcome("verify", path):
        capped.outcome(chance.choice(list(capped.CALLS)), path)
        return False
    for call in ("load", chance.choice(["restore", "export", "show"])):
        capped.outcome(call, path)
    return True
