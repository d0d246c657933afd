"""What `Preemption.check` costs a step, and how soon after a signal the job may leave.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m benchmarks.preemption
"""

import itertools
import signal
import statistics
import tempfile
import time

import torch.distributed as dist

from harness import loopback
from shardkeep import Checkpointer
from shardkeep.launch.preemption import Preemption

CHECKS = 200_000


def measure(root):
    with Checkpointer(root) as checkpointer, Preemption(checkpointer, every_minutes=60) as it:
        costs = []
        for step in range(CHECKS):
            began = time.perf_counter()
            it.check(step, {})
            costs.append((time.perf_counter() - began) * 1e6)
        dist.barrier()
        began = time.perf_counter()
        if dist.get_rank() == dist.get_world_size() - 1:
            signal.raise_signal(signal.SIGTERM)
        try:
            for step in itertools.count(CHECKS):
                dist.barrier()
                it.check(step, {"step": step})
        except SystemExit:
            return costs, time.perf_counter() - began


def main():
    loopback.apply()
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as folder:
        roots = [folder]
        dist.broadcast_object_list(roots)
        costs, leaving = measure(roots[0])
    if dist.get_rank() == 0:
        middle, tail = statistics.median(costs), statistics.quantiles(costs, n=1000)[-1]
        print(f"A check: median {middle:.1f} us, 99.9th percentile {tail:.1f} us")
        print(f"From the signal to the commit of a tiny state: {leaving:.2f} s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
