"""The export of a real ZeRO checkpoint's weights, beside DeepSpeed's own converter."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict

import torch

from benchmarks import memory, timing
from harness import other_tools, torchrun

WIDTH, LAYERS, RANKS = 2048, 60, 2
"""252 million parameters: 1.01 GB of weights, in a checkpoint of over 3 GB."""
OURS, THEIRS = "Shardkeep", "`zero_to_fp32`"


def train(root, stage):
    deepspeed = other_tools.import_deepspeed()
    deepspeed.init_distributed("gloo")
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    zero = {"stage": int(stage), "reduce_bucket_size": 1 << 24}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters()),
        config={"train_batch_size": RANKS, "bf16": {"enabled": True}, "zero_optimization": zero},
    )
    engine.backward(engine(torch.randn(1, WIDTH, dtype=torch.bfloat16)).sum())
    engine.step()
    engine.save_checkpoint(root)


def convert(root, output, name):
    """In a fresh process. The last line printed has the call's seconds and its extra MiB."""
    if name == OURS:
        from shardkeep import export

        arguments = {"destination": f"{output}/pytorch_model.bin", "only": "model"}
    else:
        other_tools.import_deepspeed()
        from deepspeed.utils.zero_to_fp32 import (
            convert_zero_checkpoint_to_fp32_state_dict as export,
        )

        arguments = {"output_dir": output}
    peaks, began = [], time.perf_counter()
    with memory.measured(peaks.append):
        export(root, **arguments)
    returned = time.perf_counter()
    with open(f"{output}/pytorch_model.bin", "rb") as file:
        os.fsync(file.fileno())
    print(json.dumps([returned - began, time.perf_counter() - began, *peaks]))


def _measure(root, output, name):
    output.mkdir()
    timing.drop_from_cache(root)
    command = [sys.executable, "-m", __name__, "convert", root, output, name]
    began = time.perf_counter()
    done = subprocess.run(command, env=torchrun.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [time.perf_counter() - began, *json.loads(done.stdout.splitlines()[-1])]


def zero(folder, count):
    rows, targets = [], []
    for stage in (2, 3):
        root, seen = folder / "root", defaultdict(list)
        torchrun.run(RANKS, "-m", __name__, "train", root, stage)
        outputs = {OURS: folder / "ours", THEIRS: folder / "theirs"}
        for turn in range(count):
            for name in list(outputs)[:: -1 if turn % 2 else 1]:
                seen[name].append(_measure(root, outputs[name], name))
            files = (torch.load(it / "pytorch_model.bin", mmap=True) for it in outputs.values())
            ours, theirs = files
            assert ours.keys() == theirs.keys() and all(ours[k].equal(theirs[k]) for k in ours)
            for output in outputs.values():
                shutil.rmtree(output)
        shutil.rmtree(root)
        ours, theirs = ([*map(statistics.median, zip(*seen[it], strict=True))] for it in outputs)
        for name, (*seconds, peak) in {OURS: ours, THEIRS: theirs}.items():
            rows.append([stage, name, *(f"{it:.2f}" for it in seconds), f"{peak:,.0f}"])
        targets += [
            timing.target(f"ZeRO-{stage} export / its converter's", ours[1] / theirs[1], 0.5),
            timing.target(f"ZeRO-{stage} export: memory", ours[-1], 256, " MiB"),
        ]
    header = ["Stage", "Tool", "Whole command, s", "The call, s", "With fsync, s", "Extra MiB"]
    timing.table("1.01 GB of weights from a ZeRO checkpoint", header, rows)
    return targets


if __name__ == "__main__":
    {"train": train, "convert": convert}[sys.argv[1]](*sys.argv[2:])
