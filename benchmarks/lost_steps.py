"""What saving every step costs in training time, and how many steps a kill would then lose.

No job is killed here. A run notes when each step ends and when each save is acknowledged, and a
kill at any instant would lose the steps between the newest of each.
"""

import bisect
import itertools
import statistics
import threading
import time
from typing import NamedTuple

import torch

from benchmarks import workloads
from benchmarks.contenders import RemoteDCP, failing_job
from benchmarks.timing import slowest, table, timed

STEP_SECONDS = 2.0
"""The computing in one step on Large. A smaller state gets a shorter step."""


class Run(NamedTuple):
    interval: int
    seconds_per_step: float
    mean_lost: float
    most_lost: int


def steps_lost(ends, acknowledged):
    """The mean over time, and the most, from the first acknowledgement to the last.

    `ends[n]` is when step n ended. `acknowledged` pairs a time with the step that was then safe.
    A save of every step loses one step until it is acknowledged:

    >>> ends = range(13)
    >>> steps_lost(ends, [(step + 0.25, step) for step in range(12)])
    (0.25, 1)

    A slow save of every fourth step loses its own duration and half the interval:

    >>> steps_lost(ends, [(step + 2, step) for step in (0, 4, 8)])
    (3.5, 5)
    """
    times = [when for when, _ in acknowledged]
    instants = sorted({*times, *(end for end in ends if times[0] < end < times[-1])})
    spans = [
        (bisect.bisect(ends, at) - 1 - acknowledged[bisect.bisect(times, at) - 1][1], until - at)
        for at, until in itertools.pairwise(instants)
    ]
    mean = sum(lost * seconds for lost, seconds in spans) / (times[-1] - times[0])
    return mean, max(lost for lost, _ in spans)


class Training:
    """Steps of a fixed amount of work on this rank's core. Each changes all of the state."""

    def __init__(self, workload, seconds):
        self._workload, self._model = workload, workloads.GPT()
        self._batch = torch.zeros(8, 32, dtype=torch.long)
        self._names = itertools.count()
        self._compute(5)
        self._passes = max(1, round(seconds / timed(self._compute, 40) * 40))

    def _compute(self, passes):
        for _ in range(passes):
            self._model(self._batch).mean().backward()

    def step(self):
        self._compute(self._passes)
        self._workload.change()
        slowest(0)  # As the exchange of gradients would, this keeps the ranks in step.

    def _save(self, start, then):
        """Begin a save. The thread that is returned calls `then` once it is acknowledged."""
        finish = start(next(self._names))
        waiter = threading.Thread(target=lambda: (finish(), then()))
        waiter.start()
        return waiter

    def warm_up(self, start):
        start(next(self._names))()

    def beside_one_save(self, start):
        """The seconds of a save, the steps that begin in them, and the seconds until those end."""
        began, steps, done = time.perf_counter(), 0, []
        waiter = self._save(start, lambda: done.append(time.perf_counter()))
        while slowest(waiter.is_alive())[0] or not steps:
            self.step()
            steps += 1
        assert done, "the save failed"
        saving, training = slowest(done[0] - began, time.perf_counter() - began)
        return saving, steps, training

    def run(self, start, interval, saves):
        """Save every `interval` steps. As in a real loop, each save waits for the one before."""
        slowest(0)
        ends, acknowledged = [time.perf_counter()], []
        for step in range(0, saves * interval, interval):
            waiter = self._save(
                start, lambda step=step: acknowledged.append((time.perf_counter(), step))
            )
            for _ in range(interval):
                self.step()
                ends.append(time.perf_counter())
            waiter.join()
        seconds = slowest(time.perf_counter() - ends[0])[0] / (saves * interval)
        assert len(acknowledged) == saves, "a save failed"
        return Run(interval, seconds, *steps_lost(ends, acknowledged))


def measure(rank, nodes, bucket, options, size, count):
    """The seconds of a step with no saves, and a run with each checkpointer."""
    workload = workloads.large(size=size)
    training = Training(workload, STEP_SECONDS * size)
    settings = {"local": nodes / str(rank), "keep_last": 1, "storage_options": options}
    with failing_job(f"{bucket}/training", **settings) as checkpointer:

        def start(step):
            return checkpointer.save(step, workload.state, durable=False).result

        for _ in range(3):
            training.warm_up(start)
            checkpointer.wait()
        alone = [timed(training.step) for _ in range(count)]
        ours = training.run(start, 1, 2 * count)
        alone += [timed(training.step) for _ in range(count)]
    usual = statistics.median(alone)

    dcp = RemoteDCP(workload, f"{bucket}/dcp", options)
    training.warm_up(dcp.start)
    saving, steps, seconds = training.beside_one_save(dcp.start)
    # Our cost counts as at least a hundredth of a step, since less than that is noise.
    cost, our_cost = seconds - steps * usual, max(ours.seconds_per_step - usual, usual / 100)
    # An interval lasts as long as its steps and the save's cost, or as the save if that is longer.
    # Rounding down favours DCP.
    interval = int(max(1, cost / our_cost, saving / (usual + our_cost)))
    theirs = training.run(dcp.start, interval, max(2, count - 1))
    dcp.close()
    return usual, {"Shardkeep, `durable=False`": ours, "DCP's `async_save`, to the root": theirs}


def print_runs(name, usual, runs):
    table(
        f"{name}: training on the CPU, and the steps that a kill would lose",
        ["", "Steps between saves", "Seconds a step", "Longer by", "Mean lost", "Most lost"],
        [
            ["No saves", "", f"{usual:.2f}", "", "", ""],
            *(
                [who, interval, f"{seconds:.2f}", f"{seconds / usual - 1:.0%}", f"{mean:.1f}", most]
                for who, (interval, seconds, mean, most) in runs.items()
            ),
        ],
    )
