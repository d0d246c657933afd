"""Strike jobs on three nodes, print a table, and exit with 1 if a promise was broken."""

import argparse
import collections
import contextlib
import gc
import importlib
import multiprocessing.connection
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from harness import loopback, s3
from tests.chaos import namespaces
from tests.chaos.jobs import FORK, Hang, end_group
from tests.chaos.nodes import judge, reference
from tests.chaos.nodes.chain import Chain
from tests.chaos.nodes.cluster import Cluster, warm_session
from tests.chaos.nodes.faults import CONTROLS, FAULTS, NOT_RUN, ONE_LOSS
from tests.chaos.nodes.jobs import Failure

TRIALS_ON_ONE_ROOT = 20
GOES_ON = judge.LOSSLESS | {judge.FELL_BACK, NOT_RUN}


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.nodes", description=__doc__)
    names = [fault.__name__ for fault in FAULTS]
    parser.add_argument("--trials", type=int, default=500, help="shared evenly among the faults")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=5, help="clusters that run side by side")
    parser.add_argument("--kib", type=int, default=256, help="the size of the state")
    parser.add_argument("--timeout", type=float, default=5, help="of each Checkpointer")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="FAULT")
    return parser.parse_args()


def is_failure(fault, outcome):
    if fault in CONTROLS:
        return outcome != CONTROLS[fault]
    return outcome not in (judge.LOSSLESS if fault in ONE_LOSS else judge.HARMLESS) | {NOT_RUN}


def run_trial(chain, fault, is_first):
    try:
        if is_first and (outcome := chain.resume()) != judge.AFRESH:
            return outcome
        return fault(chain) or chain.resume()
    except Failure as failure:
        return str(failure)
    except Hang:
        return "HANG"


def run_lane(trials, arguments, folder, pipe):
    """Run trials one after another on one cluster, and send each one's outcome."""
    os.setpgid(0, 0)
    room = max(8 << 20, 16 * 1024 * arguments.kib)
    cluster = Cluster(folder, room, namespaces.isolate())
    records, waiting = folder / "records", collections.deque(trials)
    while waiting:
        shutil.rmtree(records, ignore_errors=True)
        records.mkdir()
        with open(records / "log", "ab") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        rows = reference.rows_for(arguments.kib)
        chain = Chain(cluster, records / "journal", rows, arguments.timeout)
        for count in range(min(TRIALS_ON_ONE_ROOT, len(waiting))):
            number, fault = waiting.popleft()
            chain.random = random.Random(f"{arguments.seed} {number}")
            chain.journal.note("trial", number=number, fault=fault.__name__)
            began = time.monotonic()
            outcome, kept = run_trial(chain, fault, count == 0), None
            seconds = time.monotonic() - began
            cluster.mend()
            if is_failure(fault, outcome):
                kept = tempfile.mkdtemp(prefix="chaos-trial-")
                shutil.copytree(records, kept, dirs_exist_ok=True)
            pipe.send((number, fault, outcome, seconds, kept))
            if kept or outcome not in GOES_ON:
                break
        chain.end()
    cluster.root.kill()


def run_all(trials, arguments, scratch):
    """Yield the outcomes as they come. A lane is a process group, which ends with the run."""
    lanes = {}
    try:
        for lane in range(arguments.at_once):
            folder, (ours, theirs) = scratch / str(lane), FORK.Pipe(duplex=False)
            folder.mkdir()
            share = trials[lane :: arguments.at_once]
            process = FORK.Process(target=run_lane, args=(share, arguments, folder, theirs))
            process.start()
            theirs.close()
            lanes[ours] = process, folder
        while lanes:
            multiprocessing.connection.wait(lanes, 0.5)
            for pipe, (process, folder) in list(lanes.items()):
                if (status := process.exitcode) is not None:
                    end_group(lanes.pop(pipe)[0])  # Later its number may be a stranger's.
                with contextlib.suppress(EOFError):
                    while pipe.poll():
                        yield pipe.recv()
                if status:
                    logs = [log.read_text()[-3000:] for log in folder.glob("records/log")]
                    raise RuntimeError(f"The trial itself has failed.\n{''.join(logs)}")
    finally:
        for process, _ in lanes.values():
            end_group(process)


def table(counts, durations):
    yield "| Fault | Outcomes | Median trial, s | Longest, s |"
    yield "|---|---|--:|--:|"
    for fault in [*FAULTS, *CONTROLS]:
        if fault in counts:
            name = "control: " * (fault in CONTROLS) + fault.__name__.replace("_", " ")
            cell = ", ".join(f"{n} {outcome}" for outcome, n in counts[fault].most_common())
            seconds = durations[fault]
            yield f"| {name} | {cell} | {statistics.median(seconds):.1f} | {max(seconds):.1f} |"


def main():
    arguments, began = parse(), time.monotonic()
    if not s3.minio():
        return "This trial needs MinIO: run `make minio`."
    loopback.apply()
    torch.set_num_threads(1)
    # Done once here, rather than in each of thousands of processes.
    for module in ["torch._dynamo", "numpy.ma", "shardkeep.checkpointer", "s3fs"]:
        importlib.import_module(module)
    warm_session()
    gc.freeze()
    chosen = [fault for fault in FAULTS if fault.__name__ in arguments.only]
    faults = [chosen[number % len(chosen)] for number in range(arguments.trials)]
    random.Random(arguments.seed).shuffle(faults)
    trials = list(enumerate([*faults, *CONTROLS]))
    counts, done, failures = collections.defaultdict(collections.Counter), 0, 0
    durations = collections.defaultdict(list)
    with (
        tempfile.TemporaryDirectory(prefix="chaos-") as scratch,
        contextlib.suppress(KeyboardInterrupt),  # Show the trials so far.
        contextlib.closing(run_all(trials, arguments, Path(scratch))) as outcomes,
    ):
        for number, fault, outcome, seconds, kept in outcomes:
            durations[fault].append(seconds)
            counts[fault][outcome] += 1
            if kept:
                failures += 1
                print(f"Trial {number}, {fault.__name__}: {outcome}; see {kept}", flush=True)
            if fault not in CONTROLS and outcome != NOT_RUN:
                done += 1
                if done % 50 == 0:
                    print(f"{done} of {len(faults)} trials", file=sys.stderr)
    print("\n".join(table(counts, durations)))
    seconds = time.monotonic() - began
    print(f"\n{done} trials with seed {arguments.seed} in {seconds:.0f} s: {failures} failures")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
