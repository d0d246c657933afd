"""The public calls and commands that no other section times, beside what a user would do instead.

Each function prepares an input of one size, and returns pairs of calls by name: ours, and the
other. Files are in the page cache. Where ours makes a file durable, the other calls fsync too.
"""

import functools
import gc
import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import time

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils.data import DataLoader, DistributedSampler

import shardkeep
from benchmarks import growth, timing, workloads

_LIST = """import json, pathlib, sys
for it in sorted(pathlib.Path(sys.argv[1]).glob("*/meta.json")):
    print(json.loads(it.read_text()))"""
_CONVERT = """import sys, torch, safetensors.torch
safetensors.torch.save_file(torch.load(sys.argv[1], mmap=True)["model"], sys.argv[2])"""


def _sync(folder):
    for path in (*folder.rglob("*"), folder):
        os.fsync(descriptor := os.open(path, os.O_RDONLY))
        os.close(descriptor)


def _durably(folder, write):
    return lambda: (write(), _sync(folder))


def _python(*words):
    words = [sys.executable, *map(str, words)]
    return functools.partial(subprocess.run, words, check=True, stdout=subprocess.DEVNULL)


def _command(*words):
    return _python("-m", "shardkeep", *words)


def weights(folder, out, is_large):
    """A model and its moving average: 0.5 MB in 24 tensors, or 0.26 GB in 112."""
    count, width = (56, 768) if is_large else (12, 72)
    shapes = {f"layers.{number}.weight": (width, width) for number in range(count)}
    state = workloads.of_shapes(["model", "ema"], shapes, None).state
    run, file, sharded = folder / "run", folder / "stock.pt", folder / "dcp"
    shardkeep.save(state, run)
    torch.save(state, file)
    dcp.save(state, checkpoint_id=sharded, no_dist=True)

    def model():
        return torch.load(file, mmap=True)["model"]

    def to_safetensors(dtype):
        cast = {name: tensor.to(dtype) for name, tensor in model().items()}
        safetensors.torch.save_file(cast, out / "model.safetensors")

    def exports(name, dtype=None):
        return (
            lambda: shardkeep.export(run, f"{out}/{name}", only="model", dtype=dtype),
            _durably(out, lambda: to_safetensors(dtype or torch.float32)),
        )

    return {
        "`load`": (lambda: shardkeep.load(run), lambda: torch.load(file)),
        "`load`, `only=`": (
            lambda: shardkeep.load(run, only="model"),
            lambda: [tensor.clone() for tensor in model().values()],
        ),
        "`restore` of DCP": (
            lambda: shardkeep.restore(sharded, state),
            lambda: dcp.load(state, checkpoint_id=sharded, no_dist=True),
        ),
        "`export` to a torch file": (
            lambda: shardkeep.export(run, out / "all.pt"),
            _durably(out, lambda: torch.save(torch.load(file, mmap=True), out / "all.pt")),
        ),
        "`export` to safetensors": exports("model.safetensors"),
        "`export` to a folder": exports("hub/"),
        "`export` to bfloat16": exports("model.safetensors", torch.bfloat16),
        "`export` to float16": exports("model.safetensors", torch.float16),
        "`export` of a live state": (
            lambda: shardkeep.export(state, out / "all.pt"),
            _durably(out, lambda: torch.save(state, out / "all.pt")),
        ),
        "`export` of DCP": (
            lambda: shardkeep.export(sharded, out / "all.pt"),
            _durably(out, lambda: dcp_to_torch_save(sharded, out / "all.pt")),
        ),
        "`copy`": (
            lambda: shardkeep.copy(run, out / "fork"),
            _durably(out, lambda: shutil.copy(file, out)),
        ),
        "`shardkeep export`": (
            _command("export", run, out / "model.safetensors", "--only", "model"),
            _durably(out, _python("-c", _CONVERT, file, out / "model.safetensors")),
        ),
    }


def roots(folder, out, is_large):
    """A root of 3 checkpoints, or of 300. The other root has a JSON file in each folder."""
    run, stock = folder / "run", folder / "stock"
    with shardkeep.Checkpointer(run) as checkpointer:
        for step in range(300 if is_large else 3):
            checkpointer.save(step, {"w": torch.ones(4)}, metrics={"loss": 1 / (step + 1)})
            (stock / str(step)).mkdir(parents=True)
            (stock / str(step) / "meta.json").write_text(json.dumps({"step": step, "loss": 0.5}))

    def listed():
        return [json.loads(it.read_text()) for it in sorted(stock.glob("*/meta.json"))]

    def keep():
        newest = max(stock.iterdir())
        _durably(newest, (newest / "keep").touch)()
        _durably(newest, (newest / "keep").unlink)()

    script = _python("-c", _LIST, stock)
    return {
        "`checkpoints`": (lambda: shardkeep.checkpoints(run), listed),
        "`follow`": (lambda: list(shardkeep.follow(run, timeout=0)), listed),
        "`pin` and `unpin`": (lambda: (shardkeep.pin(run), shardkeep.unpin(run)), keep),
        "`shardkeep ls`": (_command("ls", run), script),
        "`shardkeep clean`": (_command("clean", run), script),
        "`shardkeep follow`": (_command("follow", run, "--timeout", "0"), script),
        "`shardkeep pin`": (_command("pin", run), script),
    }


def values(folder, out, is_large):
    """A log of 100 dicts, or of 100,000."""
    state = growth.plain_values(100_000 if is_large else 100)
    run, file, pickled = folder / "run", folder / "stock.pt", folder / "stock.pickle"
    shardkeep.save(state, run)
    pickled.write_bytes(pickle.dumps(state))
    torch.save(state, file)
    return {
        "`save` of plain values": (
            lambda: shardkeep.save(state, out / "run"),
            _durably(out, lambda: torch.save(state, out / "all.pt")),
        ),
        "`restore` of plain values": (
            lambda: shardkeep.restore(run, {"log": None}),
            lambda: pickle.loads(pickled.read_bytes()),
        ),
        "`load` of plain values": (
            lambda: shardkeep.load(run),
            lambda: pickle.loads(pickled.read_bytes()),
        ),
        "`export` of plain values": (
            lambda: shardkeep.export(run, out / "all.pt"),
            _durably(out, lambda: torch.save(pickle.loads(pickled.read_bytes()), out / "all.pt")),
        ),
    }


def loaders(folder, out, is_large):
    """One shuffled epoch of numbers: 8,000 in batches of 8, or 512,000 in batches of 512."""
    size = 512 if is_large else 8
    dataset = range(1000 * size)
    ours = shardkeep.ElasticDataLoader(dataset, global_batch_size=size, shuffle=True)
    stock = DataLoader(dataset, size, sampler=DistributedSampler(dataset, 1, 0))
    return {"`ElasticDataLoader`": (lambda: list(ours), lambda: list(stock))}


def pretrained(folder, out, is_large):
    """A Llama of 0.4 MB, or of 0.26 GB."""
    import transformers

    from shardkeep.launch.huggingface import export_pretrained, load_pretrained

    transformers.logging.disable_progress_bar()
    layers, width = (12, 640) if is_large else (2, 32)
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )
    llama, hub, run, file = transformers.LlamaForCausalLM, *(folder / it for it in "abc")
    model = llama(config)
    model.save_pretrained(hub)
    shardkeep.save({"model": model}, run)
    torch.save(model.state_dict(), file)

    def on_meta():
        with torch.device("meta"):
            return llama(config)

    def convert():
        on_meta().save_pretrained(out, state_dict=torch.load(file, mmap=True))

    return {
        "`load_pretrained`": (
            lambda: load_pretrained(hub, on_meta()),
            # It only maps the file, and training would then copy each page.
            lambda: [it.detach().mul_(1) for it in llama.from_pretrained(hub).parameters()],
        ),
        "`export_pretrained`": (lambda: export_pretrained(run, out), _durably(out, convert)),
    }


def doctor(folder, out, is_large):
    """A state of 1 MiB, or of 128. The other saves one with torch, and loads it."""
    size = 128 if is_large else 1
    script = "import os, sys, torch; torch.save(torch.rand(int(sys.argv[1]) << 18), sys.argv[2])"
    script += "; os.fsync(os.open(sys.argv[2], 0)); torch.load(sys.argv[2])"
    words = [sys.executable, "-m", "shardkeep", "doctor", out, "--size", str(size)]
    return {
        "`shardkeep doctor`": (
            lambda: subprocess.run(words, stdout=subprocess.DEVNULL),  # 1 means a slow machine.
            _python("-c", script, size, out / "all.pt"),
        )
    }


INPUTS = (weights, roots, values, loaders, pretrained, doctor)


def _seconds(call, out):
    out.mkdir()
    gc.collect()
    began = time.perf_counter()
    call()
    seconds = time.perf_counter() - began
    shutil.rmtree(out)
    return seconds


def _medians(pair, out, count):
    """A call that takes under half a second gets a first round that does not count."""
    rounds = [[_seconds(call, out) for call in pair]]
    if max(rounds[0]) < 0.5:
        rounds.clear()
    while len(rounds) < count:
        rounds.append([_seconds(call, out) for call in pair])
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def survey(folder, count):
    times = {}
    for prepare in INPUTS:
        for is_large in (False, True):
            (inputs := folder / "inputs").mkdir()
            for name, pair in prepare(inputs, folder / "out", is_large).items():
                times.setdefault(name, []).append(_medians(pair, folder / "out", min(count, 3)))
            shutil.rmtree(inputs)
    rows = [
        [
            name,
            *(it for a, b in pairs for it in (f"{a * 1e3:.1f}", f"{b * 1e3:.1f}", f"{a / b:.2g}x")),
        ]
        for name, pairs in times.items()
    ]
    header = [
        "Milliseconds",
        "Small: ours",
        "The other",
        "Ratio",
        "Large: ours",
        "The other",
        "Ratio",
    ]
    timing.table("Other calls and commands", header, rows)
    return []
