"""A real training loop with each checkpointer: the first pause, later ones, and saving every step.

Each contender gets new processes, so that its first save is a job's first.
"""

import shutil
import statistics
import time

import torch
import torch.distributed as dist

from benchmarks import contenders, timing, workloads
from benchmarks.contenders import Shardkeep, TorchCheckpointing, TunedDCP
from benchmarks.speed import OURS, on_ranks
from benchmarks.timing import target
from harness.ranks import RankFailed

STEP_SECONDS = 1.0
STEPS_BEFORE_THE_FIRST_SAVE = 3


class Loop:
    """Large as a live FSDP2 model. A step has enough micro-batches to last about a second."""

    def __init__(self, device):
        self.device, self.micro_batches = device, 1
        self.model, self.optimizer = workloads.untrained(workloads.GPT2, device)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.locals = [it.to_local() for it in self.model.parameters()]
        shape = (4, 512) if device == "cuda" and torch.version.cuda else (1, 4)
        self.tokens = torch.zeros(shape, dtype=torch.long, device=device)

    def step(self, contender):
        for _ in range(self.micro_batches):
            self.model(self.tokens).mean().backward()
        with contender.copied():
            self.optimizer.step()
        self.optimizer.zero_grad()
        if self.device == "cuda":
            torch.cuda.current_stream().synchronize()


def _train(rank, kind, device, folder, count, every_step):
    loop = Loop(device)
    contender = kind(loop, folder)
    for step in range(STEPS_BEFORE_THE_FIRST_SAVE):
        seconds = timing.timed(loop.step, contender)
        if step == 0:
            contender.prepare()
    loop.micro_batches = max(1, round(STEP_SECONDS / seconds))

    pauses = []
    for step in range(count + 1):
        dist.barrier()
        began = time.perf_counter()
        finish = contender.start(step)
        pauses += timing.slowest(time.perf_counter() - began)
        finish()
        timing.empty(folder)
    result = {"first": pauses[0], "pause": statistics.median(pauses[1:])}
    if every_step:
        result |= _save_every_step(loop, contender, range(count + 1, 2 * count + 2))
    contender.close()
    return result


def _save_every_step(loop, contender, steps):
    """As users do, each save first waits for the one before it."""
    alone = statistics.median(timing.timed(loop.step, contender) for _ in steps)
    seconds, finish = [], None
    for step in steps:
        began = time.perf_counter()
        if finish:
            finish()
        finish = contender.start(step)
        loop.step(contender)
        seconds += timing.slowest(time.perf_counter() - began)
    finish()
    return {"step": alone, "lost": statistics.median(seconds[1:]) - alone}


def compare(title, size, device, kinds, folder, count, *, every_step):
    """Print the table, and return the figures by name. A peer that fails is left out, and named."""
    results = {}
    for kind in kinds:
        where = folder / kind.__name__
        try:
            results[kind.name] = on_ranks(size, _train, kind, device, where, count, every_step)[0]
        except RankFailed as error:
            if issubclass(kind, Shardkeep):
                raise
            print(f"\n{kind.name} failed here: {str(error).strip().splitlines()[-1]}")
        shutil.rmtree(where, ignore_errors=True)
    header = ["Seconds", "First pause", "Later pauses", "A step", "Lost in each, if all are saved"]
    rows = [[name, *(f"{it:.3f}" for it in result.values())] for name, result in results.items()]
    timing.table(title, header[: len(rows[0])], rows)
    return results


def first_pause(folder, count):
    kinds = [Shardkeep, TunedDCP, *contenders.installed(TorchCheckpointing)]
    results = compare("A job's first pause", 2, "cpu", kinds, folder, count, every_step=False)
    ratio = results[OURS]["first"] / results[OURS]["pause"]
    return [target("A job's first pause / a later one", ratio, 1.5)]
