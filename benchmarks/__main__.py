"""Measure speed and scale, print the tables in Markdown, and draw the chart. Needs Linux."""

import argparse
import functools
import os
import tempfile
from pathlib import Path

import torch

from benchmarks import (
    averaging,
    cuda,
    growth,
    operating,
    overhead,
    reading,
    scale,
    speed,
    stores,
    survey,
    tier,
    timing,
    training,
    uploads,
    zero,
)
from harness import loopback

SECTIONS = {
    section.__name__: section
    for section in (
        *(speed.large, speed.export, speed.many, speed.fsdp2, speed.small_fsdp2),
        *(speed.slowdown, speed.replicated, speed.reshard, speed.reuse, speed.minio),
        *(speed.divergence, speed.many_alone, overhead.replan, overhead.ddp, overhead.tiny),
        *(training.first_pause, zero.zero, uploads.https, survey.survey, averaging.average),
        *(reading.startup, reading.diff, reading.other_formats),
        *(scale.ranks, growth.growth, growth.values, cuda.cuda, cuda.stager),
        *(operating.outage, operating.copy, uploads.uploads, stores.stores, tier.tier),
    )
}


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
    sections = SECTIONS | {"tier": functools.partial(tier.tier, tmpfs=args.local, size=args.size)}
    loopback.apply()
    args.folder.mkdir(parents=True, exist_ok=True)
    print(f"torch {torch.__version__}, {os.cpu_count()} cores, medians of {args.rounds} rounds")
    rows = []
    for name in args.only:
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            rows += sections[name](Path(scratch).resolve(), args.rounds)
    timing.table("Targets", ["Measure", "Measured", "At most", "Met"], rows)
    if speed.charted:
        from benchmarks import chart

        args.chart.parent.mkdir(parents=True, exist_ok=True)
        chart.draw(speed.charted, args.chart)
        print(f"\nThe chart is {args.chart}.")


if __name__ == "__main__":
    main()
