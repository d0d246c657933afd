"""Runs an example as it is, writes down what its model is given, and holds it for a kill.

The arguments are a folder, and then the example's command line.
"""

import json
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from shardkeep.launch.preemption import Preemption

folder, sys.argv = Path(sys.argv[1]), sys.argv[2:]
size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
HELD_AT = {2: 14, 3: 43}
given, check = [], Preemption.check


def note_inputs(module, inputs):
    if isinstance(module, torch.nn.Sequential):
        given[:] = inputs[0].sum(1, dtype=torch.float64).tolist()


def check_or_hold(preemption, step, state, **options):
    (folder / f"{size}-{rank}-{step}").write_text(json.dumps(given))
    if step == HELD_AT.get(size):
        preemption._checkpointer.wait()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # It dies without a last save.
        dist.barrier()
        print(f"{size} ranks wait to be killed", flush=True)
        while True:
            dist.barrier()
            time.sleep(0.1)
    return check(preemption, step, state, **options)


while size == 1 and not (folder / "may finish").exists():  # The first node has come up alone.
    time.sleep(0.1)
torch.nn.modules.module.register_module_forward_pre_hook(note_inputs)
Preemption.check = check_or_hold
runpy.run_path(sys.argv[0], run_name="__main__")
