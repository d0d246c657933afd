"""Peak memory of save, restore and export for one large tensor, beside DCP's.

    python -m benchmarks.memory [--gib 4.2] [--folder DIR]

The tensor is sharded along its columns over two ranks, the worst case for an export, which
writes rows. Every operation runs in fresh processes, at the full size and at a tenth of it.
A figure is the peak resident memory of the hungriest process, less what that process held after
its imports and with its own piece of the tensor in place. Linux only.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import loopback, s3

COLUMNS = 1 << 15
STAGING_BYTES = 128 << 20
RANKS = 2
OPERATIONS = {
    "save": "save (`staging_bytes` of 128 MiB)",
    "restore": "restore",
    "export": "export to a torch file",
    "safetensors": "export to safetensors",
    "s3-save": "save to S3 (`staging_bytes` of 128 MiB)",
    "s3-restore": "restore from S3",
    "s3-export": "export from S3 to S3",
    "dcp-save": "DCP: save",
    "dcp-restore": "DCP: load",
    "dcp-export": "DCP: `dcp_to_torch_save`",
}


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


@contextlib.contextmanager
def measured(report=print):
    """Report how far resident memory rose within the block, in MiB."""
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before = resident("VmRSS")
    yield
    report(resident("VmHWM") - before)


def work(operation, rows, folder, options):
    import s3fs  # noqa: F401
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    from shardkeep import Checkpointer, export, restore

    def columns(rank):
        width = COLUMNS // RANKS
        return torch.arange(rank * width, (rank + 1) * width, dtype=torch.float32)

    tool, _, verb = operation.rpartition("-")
    place = {"storage_options": options} if tool == "s3" else {}
    base = "s3://memory" if tool == "s3" else folder
    root = f"{base}/{tool}root"
    if verb in ("export", "safetensors"):
        file = f"{base}/model.{'pt' if verb == 'export' else verb}"
        with measured():
            dcp_to_torch_save(root, file) if tool == "dcp" else export(root, file, **place)
        if tool != "s3":
            if verb == "export":
                last = torch.load(file, mmap=True)["weight"][-1]
                assert torch.equal(last, torch.arange(COLUMNS) + rows - 1.0)
            os.remove(file)
        return

    dist.init_process_group("gloo")
    piece = torch.arange(rows)[:, None].float() + columns(dist.get_rank())
    if verb == "restore":
        piece.zero_()
    state = {"weight": DTensor.from_local(piece, init_device_mesh("cpu", (RANKS,)), [Shard(1)])}
    with measured():
        if tool == "dcp":
            (dcp.save if verb == "save" else dcp.load)(state, checkpoint_id=root)
        elif verb == "save":
            with Checkpointer(root, staging_bytes=STAGING_BYTES, **place) as checkpointer:
                checkpointer.save(1, state)
        else:
            restore(root, state, **place)
    assert torch.equal(piece[-1], columns(dist.get_rank()) + rows - 1)
    dist.destroy_process_group()


def peak(operation, rows, folder, options):
    size = RANKS if operation.endswith(("save", "restore")) else 1
    job = json.dumps([operation, rows, folder, options])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(loopback.free_port())}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.memory", "--job", job],
            env=os.environ | shared | {"RANK": str(rank), "WORLD_SIZE": str(size)},
            stdout=subprocess.PIPE,
        )
        for rank in range(size)
    ]
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        sys.exit(f"{operation} failed")
    return max(map(int, outputs))


def peaks(rows, parent):
    import fsspec

    with tempfile.TemporaryDirectory(dir=parent) as folder:
        os.mkdir(f"{folder}/s3")
        with s3.serve(f"{folder}/s3") as options:
            fsspec.filesystem("s3", **options).mkdir("memory")
            for operation in OPERATIONS:
                yield peak(operation, rows, folder, options)
                if operation == "safetensors":
                    shutil.rmtree(f"{folder}/root")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gib", type=float, default=4.2, help="the size of the tensor")
    parser.add_argument("--folder", help="where to write; needs four times the size")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    loopback.apply()
    if arguments.job:
        work(*json.loads(arguments.job))
        return
    sizes = (arguments.gib / 10, arguments.gib)
    results = [list(peaks(int(gib * 2**30 / 4 / COLUMNS), arguments.folder)) for gib in sizes]
    print(f"| Extra memory, MiB | {sizes[0]:g} GiB tensor | {sizes[1]:g} GiB tensor |")
    print("|---|--:|--:|")
    for label, small, large in zip(OPERATIONS.values(), *results, strict=True):
        print(f"| {label} | {small:,} | {large:,} |")


if __name__ == "__main__":
    main()
