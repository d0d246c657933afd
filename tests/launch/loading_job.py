"""A job whose loader has workers, and which is signalled as its arguments say."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch

import shardkeep
from shardkeep.launch.preemption import Preemption

SIGNALLED_AT = 3


def batches_of(method, library):
    kind = torch.utils.data.DataLoader
    if library == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    return iter(kind(torch.arange(1000), num_workers=1, multiprocessing_context=method))


def main(folder, method, library, first, when):
    batches = batches_of(method, library) if first == "loader" else None
    with contextlib.ExitStack() as stack:
        checkpointer = stack.enter_context(shardkeep.Checkpointer(Path(folder, "run")))
        preemption = stack.enter_context(Preemption(checkpointer))
        batches = batches or batches_of(method, library)
        (worker,) = multiprocessing.active_children()
        Path(folder, "worker").write_text(str(worker.pid))
        if when == "starting":
            os.killpg(0, signal.SIGTERM)
        for step, batch in enumerate(batches):
            if step == SIGNALLED_AT:
                print("Signal me", flush=True)
                while not preemption._signal:
                    time.sleep(0.01)
                for _ in range(10):  # More than has been prefetched.
                    batch = next(batches)
            preemption.check(step, {"batch": batch})


if __name__ == "__main__":
    main(*sys.argv[1:])
