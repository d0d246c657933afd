"""Builds files by hand: zips around a given pickle, safetensors headers and DCP directories."""

import io
import pickle
import struct
import zipfile

import torch
import torch.distributed.checkpoint as dcp

from shardkeep.formats.torch_file.reader import LEGACY_MAGIC


def pickled(value):
    """The instructions that leave `value` on the stack."""
    return pickle.dumps(value, 2)[2:-1]


def zipped(records, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, data in records.items():
            archive.writestr(name, data)
    return file.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def torch_zip(instructions=b"}", method=zipfile.ZIP_STORED, others=()):
    records = {"data.pkl": b"\x80\x02" + instructions + b".", "version": b"3\n", **dict(others)}
    return zipped({f"a/{name}": data for name, data in records.items()}, method)


def legacy(instructions, keys=b"]"):
    parts = LEGACY_MAGIC, pickled(1001), pickled({"little_endian": True}), instructions, keys
    return b"".join(b"\x80\x02" + part + b"." for part in parts)


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def safetensors(header, data=b""):
    return struct.pack("<Q", len(header)) + header + data


def dcp_files(folder, state, change=None):
    """The files of a DCP directory by name, after `change` has edited its metadata."""
    dcp.save(state, checkpoint_id=folder)
    files = {file.name: file.read_bytes() for file in sorted(folder.iterdir())}
    metadata = pickle.loads(files[".metadata"])
    metadata.storage_meta = None  # It has a random id, and a seed must give the same files.
    if change:
        change(metadata)
    return files | {".metadata": pickle.dumps(metadata, 2)}


def put(content, path):
    """Write one file, or a folder of them by name."""
    if isinstance(content, bytes):
        path.unlink(missing_ok=True)  # Writing over a file makes ext4 wait for the disk.
        path.write_bytes(content)
    else:
        path.mkdir(exist_ok=True)
        for name, data in content.items():
            put(data, path / name)
    return path
