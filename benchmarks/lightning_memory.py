"""Peak memory and time of `Trainer.save_checkpoint`, with Lightning's own plugin and with ours.

    python -m benchmarks.lightning_memory [--layers 8] [--rounds 3] [--folder DIR]

Each save runs in a fresh process, after one step of AdamW. Linux only.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.memory import resident

PLUGINS = ("TorchCheckpointIO", "ShardkeepIO")
WIDTH = 4096


def save_once(plugin, layers, path):
    import lightning
    import torch

    from shardkeep.launch.lightning import ShardkeepIO

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(
                *(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers))
            )

        def training_step(self, inputs):
            return self.layers(inputs).sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    plugins = ShardkeepIO() if plugin == "ShardkeepIO" else None
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, barebones=True, plugins=plugins)
    model = Model()
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(1, WIDTH)))
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before, began = resident("VmRSS"), time.perf_counter()
    trainer.save_checkpoint(path, weights_only=False)
    print(os.path.getsize(path) >> 20, resident("VmHWM") - before, time.perf_counter() - began)
    saved = torch.load(path, mmap=True)["state_dict"]
    assert all(torch.equal(saved[name], value) for name, value in model.state_dict().items())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=8, help="192 MiB of checkpoint each")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default="runs")
    parser.add_argument("--plugin", choices=PLUGINS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.plugin:
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            return save_once(args.plugin, args.layers, Path(scratch, "model.ckpt"))
    figures = {plugin: [] for plugin in PLUGINS}
    for plugin in PLUGINS * args.rounds:
        command = [sys.executable, "-m", "benchmarks.lightning_memory", *sys.argv[1:]]
        ran = subprocess.run([*command, "--plugin", plugin], capture_output=True, text=True)
        if ran.returncode:
            sys.exit(ran.stderr)
        figures[plugin].append([float(word) for word in ran.stdout.split()[-3:]])
    print("| Plugin | File, MiB | Extra memory, MiB | Seconds |\n|---|---|---|---|")
    for plugin, rounds in figures.items():
        size, memory, seconds = map(statistics.median, zip(*rounds, strict=True))
        print(f"| `{plugin}` | {size:,.0f} | {memory:,.0f} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
