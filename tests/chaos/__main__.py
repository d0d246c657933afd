"""Run the trials, print a table, and exit with 1 if Shardkeep lost anything or hung."""

import argparse
import collections
import contextlib
import gc
import importlib
import multiprocessing.connection
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch

from harness import loopback, s3
from tests.chaos import trials
from tests.chaos.jobs import FORK, PATIENCE, end_group
from tests.chaos.subjects import SUBJECTS

OURS = "shardkeep"
HARMLESS = {trials.EXACT, trials.FELL_BACK, trials.NOT_RUN}


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--trials", type=int, default=165, help="of ours, for each disk fault")
    parser.add_argument("--s3", type=int, default=20, help="of ours, for each S3 fault")
    parser.add_argument("--others", type=int, default=20, help="of each other way, for each fault")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--at-once", type=int, default=4, help="trials that run side by side")
    return parser.parse_args()


def run_one(case, seed, folder, s3_options, pipe):
    os.setpgid(0, 0)
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    fault, subject, number = case
    chance = random.Random(f"{seed} {fault.__name__} {number}")
    pipe.send(trials.Trial(SUBJECTS[subject], folder, chance, s3_options).run(fault))
    signal.pause()  # While it lives, its process group is ours to end.


def run_all(cases, arguments, scratch, s3_options):
    """Yield each case with its outcome. A trial is a process group, which ends with it."""
    waiting, running = collections.deque(cases), {}
    try:
        while waiting or running:
            while waiting and len(running) < arguments.at_once:
                case, folder = waiting.popleft(), Path(tempfile.mkdtemp(dir=scratch))
                ours, theirs = FORK.Pipe()
                process = FORK.Process(
                    target=run_one, args=(case, arguments.seed, folder, s3_options, theirs)
                )
                process.start()
                theirs.close()
                running[ours] = case, folder, process, time.monotonic() + 4 * PATIENCE
            multiprocessing.connection.wait(running, 1)
            for pipe, (case, folder, process, give_up) in list(running.items()):
                if pipe.poll() or process.exitcode is not None or time.monotonic() > give_up:
                    outcome = trials.HANG if process.exitcode is None else "crash"
                    try:
                        outcome = pipe.recv() if pipe.poll() else outcome
                    except EOFError:
                        outcome = "crash"
                    end_group(running.pop(pipe)[2])
                    if case[1] == OURS and outcome not in (trials.EXACT, trials.FELL_BACK):
                        kept = shutil.move(folder, tempfile.mkdtemp(prefix="chaos-trial-"))
                        print(f"{case[0].__name__} {case[2]}: {outcome}; see {kept}", flush=True)
                    shutil.rmtree(folder, ignore_errors=True)
                    yield case, outcome
    finally:
        for _, _, process, _ in running.values():
            end_group(process)


def table(counts, subjects):
    yield f"| Fault | {' | '.join(subjects)} |"
    yield "|---" * (len(subjects) + 1) + "|"
    for fault in trials.ON_DISK + trials.OURS_ON_DISK + trials.ON_S3:
        cells = [
            ", ".join(f"{n} {outcome}" for outcome, n in counts[fault, subject].most_common())
            for subject in subjects
        ]
        if any(cells):
            yield f"| {fault.__name__.replace('_', ' ')} | {' | '.join(cells)} |"


def main():
    arguments = parse()
    loopback.apply()
    torch.set_num_threads(1)
    # Imported once here, rather than in each of thousands of processes.
    for module in ["torch._dynamo", "shardkeep.checkpointer", *["s3fs"] * bool(arguments.s3)]:
        importlib.import_module(module)
    gc.freeze()
    repeats = {
        (fault, subject): arguments.trials if subject == OURS else arguments.others
        for fault in trials.ON_DISK
        for subject in SUBJECTS
    }
    repeats |= {(fault, OURS): arguments.trials for fault in trials.OURS_ON_DISK}
    repeats |= {(fault, OURS): arguments.s3 for fault in trials.ON_S3}
    cases = [(*pair, number) for pair, count in repeats.items() for number in range(count)]
    random.Random(arguments.seed).shuffle(cases)
    counts = collections.defaultdict(collections.Counter)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos-")))
        s3_options = stack.enter_context(s3.serve(scratch / "s3")) if arguments.s3 else None
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))  # Show the trials so far.
        outcomes = run_all(cases, arguments, scratch, s3_options)
        for done, (case, outcome) in enumerate(
            stack.enter_context(contextlib.closing(outcomes)), 1
        ):
            counts[case[:2]][outcome] += 1
            if done % 100 == 0:
                print(f"{done} of {len(cases)} trials", file=sys.stderr)
    print("\n".join(table(counts, list(SUBJECTS) if arguments.others else [OURS])))
    ours = sum((c for (_, subject), c in counts.items() if subject == OURS), collections.Counter())
    failures = sum(n for outcome, n in ours.items() if outcome not in HARMLESS)
    print(f"\nShardkeep: {ours.total() - ours[trials.NOT_RUN]} trials, {failures} failures")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
