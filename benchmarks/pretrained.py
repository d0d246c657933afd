"""Peak memory of `load_pretrained` and `export_pretrained`, beside transformers' own functions.

    python -m benchmarks.pretrained [--experts 16] [--folder DIR]

The model is a Mixtral of one layer in float32. Its experts are separate tensors in the folder and
two fused ones in the model, each larger than the 256 MiB that either function may add. Every
operation runs in fresh processes. A figure is the peak resident memory of the hungriest one, less
what it held after its imports, and less its own part of the model if it has one. Linux only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.memory import measured
from harness import loopback

LIMIT_MIB = 256
OPERATIONS = {
    "load": ("`load_pretrained` into FSDP2, 2 ranks", 2),
    "load-cast": ("The same, into bfloat16", 2),
    "export": ("`export_pretrained`", 1),
    "export-cast": ("The same, to bfloat16", 1),
    "stock-load": ("transformers: `from_pretrained`, with the pages that it maps", 1),
    "stock-export": ("transformers: `save_pretrained`, besides the whole model", 1),
}


def work(operation, folder, experts):
    import torch
    import torch.distributed as dist
    import transformers
    from torch.distributed.fsdp import fully_shard

    import shardkeep
    from shardkeep.launch.huggingface import export_pretrained, load_pretrained

    transformers.logging.disable_progress_bar()
    dtype = torch.bfloat16 if operation.endswith("cast") else torch.float32
    config = transformers.MixtralConfig(
        hidden_size=1024, intermediate_size=5120, num_hidden_layers=1, num_local_experts=experts
    )
    source, run, out = (Path(folder, name) for name in ("source", "run", operation))
    with torch.device("cpu" if operation in ("make", "stock-export") else "meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if operation == "make":
        model.save_pretrained(source)
        shardkeep.save({"model": model}, run)
        sizes = [it.nbytes >> 20 for it in model.parameters()]
        return print(f"The model has {sum(sizes):,} MiB, and its largest tensor {max(sizes):,}.")
    if operation.startswith("load"):
        dist.init_process_group("gloo")
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))

    rises, began = [], time.perf_counter()
    with measured(rises.append):
        if operation.startswith("load"):
            load_pretrained(source, model)
        elif operation.startswith("export"):
            export_pretrained(run, out, model, dtype=dtype)
        elif operation == "stock-load":
            model = type(model).from_pretrained(source)
            sum(it.sum() for it in model.parameters())  # It maps some weights without reading them.
        else:
            model.save_pretrained(out)
    held = [it.to_local() if dist.is_initialized() else it for it in model.parameters()]
    own = sum(it.nbytes for it in held) >> 20 if "load" in operation else 0
    print(rises[0] - own, time.perf_counter() - began)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def run(operation, ranks, folder, experts):
    """What each rank printed."""
    command = [sys.executable, "-m", __spec__.name, "--work", operation, "--folder", folder]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(loopback.free_port())}
    processes = [
        subprocess.Popen(
            [*command, "--experts", str(experts)],
            env=os.environ | group | {"RANK": str(rank), "WORLD_SIZE": str(ranks)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]
    printed = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit(f"{operation} failed.")
    return printed


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pretrained", description=__doc__)
    parser.add_argument("--experts", type=int, default=16)
    parser.add_argument("--folder", type=Path, default="runs", help="on the disk to be measured")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    args = parser.parse_args()
    loopback.apply()
    if args.work:
        return work(args.work, args.folder, args.experts)
    args.folder.mkdir(parents=True, exist_ok=True)
    over = []
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        print(*run("make", 1, folder, args.experts))
        print("| | Beyond the model, MiB | Seconds |\n|---|--:|--:|")
        for operation, (label, ranks) in OPERATIONS.items():
            figures = [map(float, it.split()) for it in run(operation, ranks, folder, args.experts)]
            extra, seconds = map(max, zip(*figures, strict=True))
            print(f"| {label} | {extra:,.0f} | {seconds:.1f} |", flush=True)
            over += [operation] if extra > LIMIT_MIB and "stock" not in operation else []
    if over:
        raise SystemExit(f"More than {LIMIT_MIB} MiB: {', '.join(over)}")


if __name__ == "__main__":
    main()
