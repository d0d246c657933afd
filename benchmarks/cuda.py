"""The pause and the restore of a state on one GPU, beside DCP and the hardware's limit."""

import statistics

import torch

from benchmarks import timing, workloads
from benchmarks.contenders import Hardware, Shardkeep, TunedDCP
from benchmarks.speed import LIMIT, OURS, on_ranks
from benchmarks.timing import target


class PinnedHardware(Hardware):
    """Its copies are between the device and pinned memory."""

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        address = self.warm[0].data_ptr()
        assert not int(torch.cuda.cudart().cudaHostRegister(address, len(self.view), 0))

    def copy(self, targets, sources):
        for to, source in zip(targets, sources, strict=True):
            to.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    def start(self, step):
        self.copy(self.warm, self.workload.locals)
        return self._write

    def upload(self):
        self.copy(self.workload.locals, self.warm)

    def close(self):
        torch.cuda.cudart().cudaHostUnregister(self.warm[0].data_ptr())


def _compare(rank, build, kinds, folder, count):
    with torch.device("cpu"):
        workload = build(device="cuda")
        hardware = PinnedHardware(workload, f"{folder}/raw")
        hardware.start(0)
        upload = statistics.median(timing.timed(hardware.upload) for _ in range(count))
        pairs = [(k(workload, f"{folder}/{k.__name__}"), f"{folder}/{k.__name__}") for k in kinds]
        results = timing.rounds(workload, [(hardware, f"{folder}/raw"), *pairs], count)
    results[LIMIT]["restore"] = max(results[LIMIT]["restore"], upload)
    return results


def cuda(folder, count):
    if not torch.cuda.device_count():
        print("\nThere is no GPU, so CUDA is not measured.")
        return []
    rows = []
    # DCP would take minutes over Many.
    for build, kinds in ((workloads.large, [Shardkeep, TunedDCP]), (workloads.many, [Shardkeep])):
        name = f"{build.__name__.title()} on {torch.cuda.get_device_name()}"
        results = on_ranks(1, _compare, build, kinds, folder / build.__name__, count)[0]
        timing.times_table(name, results)
        pause, restore = (results[OURS][it] / results[LIMIT][it] for it in ("pause", "restore"))
        rows.append(target(f"{name}: pause / a pinned copy to the host", pause, 1.2))
        rows.append(target(f"{name}: restore / the slower of the read and the copy", restore, 1.3))
    return rows
