"""Measure speed and scale, print the tables in Markdown, and draw the chart. Needs Linux."""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

import torch

from benchmarks import speed, timing
from harness import loopback

MODULES = {
    "speed": [
        *("large", "export", "many", "many_alone", "fsdp2", "small_fsdp2", "slowdown"),
        *("replicated", "reshard", "reuse", "minio", "divergence"),
    ],
    "training": ["first_pause"],
    "overhead": ["replan", "ddp", "tiny"],
    "reading": ["startup", "diff", "other_formats"],
    "averaging": ["average"],
    "survey": ["survey"],
    "zero": ["zero"],
    "scale": ["ranks"],
    "growth": ["growth", "values"],
    "cuda": ["cuda", "stager"],
    "operating": ["outage", "copy"],
    "uploads": ["uploads", "https"],
    "stores": ["stores"],
    "tier": ["tier"],
}
"""Each module's sections. It is imported only for those, since some need other packages."""
SECTIONS = {name: module for module, names in MODULES.items() for name in names}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default="runs", help="on the disk to be measured")
    parser.add_argument("--chart", type=Path, default="runs/performance.png")
    parser.add_argument("--local", type=Path, default="/dev/shm", help="for tier: a tmpfs")
    parser.add_argument("--size", type=float, default=1.0, help="for tier: a fraction of Large")
    args = parser.parse_args()
    if args.rounds < 1 or not args.size > 0:
        parser.error("--rounds and --size must be above 0")
    if "tier" in args.only and not args.local.is_dir():
        parser.error(f"--local must be a directory, and {args.local} is not")
    loopback.apply()
    args.folder.mkdir(parents=True, exist_ok=True)
    print(f"torch {torch.__version__}, {os.cpu_count()} cores, medians of {args.rounds} rounds")
    rows = []
    for name in args.only:
        section = getattr(importlib.import_module(f"benchmarks.{SECTIONS[name]}"), name)
        options = {"tmpfs": args.local, "size": args.size} if name == "tier" else {}
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            rows += section(Path(scratch).resolve(), args.rounds, **options)
    timing.table("Targets", ["Measure", "Measured", "At most", "Met"], rows)
    if speed.charted:
        from benchmarks import chart

        args.chart.parent.mkdir(parents=True, exist_ok=True)
        chart.draw(speed.charted, args.chart)
        print(f"\nThe chart is {args.chart}.")


if __name__ == "__main__":
    main()
