"""A worker whose job loses a worker in the save of step 2, and a node in that of step 4."""

import os
import signal
import stat
import sys
import time
from pathlib import Path

folder, port = Path(sys.argv[1]), int(sys.argv[2])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if size < 4 and not (folder / "fault-4").exists():
    time.sleep(600)  # The other node is late. torchrun starts over when it comes.

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

import shardkeep  # noqa: E402

real_fsync = os.fsync


def fail_in_save(step):
    def fsync(descriptor):
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            return real_fsync(descriptor)
        (folder / f"fault-{step}").touch()
        print(f"inside the save of step {step}")
        if step == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)

    os.fsync = fsync


dist.init_process_group("gloo")
# Gloo trips over the keys of an earlier life, so it gets a new Store each time. Shardkeep is
# given the rendezvous Store, which keeps them all.
lasting = dist.ProcessGroup(dist.PrefixStore("job", dist.TCPStore("127.0.0.1", port)), rank, size)
rows = 64 // size
weights = torch.arange(64.0 * 64).reshape(64, 64)[rank * rows : (rank + 1) * rows].clone()
state = {"weights": shardkeep.Sharded(weights, (64, 64), (rank * rows, 0))}
is_victim = os.environ["NODE"] == "second" and os.environ["LOCAL_RANK"] == "1"

with shardkeep.Checkpointer(folder / "run", timeout=15, process_group=lasting) as checkpointer:
    resumed = checkpointer.resume(state)
    if rank == 0:
        with open(folder / "lives", "a") as lives:
            print(size, resumed.step if resumed else 0, file=lives)
    for step in range(resumed.step + 1 if resumed else 1, 6):
        weights.mul_(2).add_(step)
        dist.barrier()
        if is_victim and step in (2, 4) and not (folder / f"fault-{step}").exists():
            fail_in_save(step)
        checkpointer.save(step, state)
        checkpointer.wait()
