"""The ways to checkpoint that are tried, and a state whose bytes say which save it is from."""

import contextlib
import shutil
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep

TIMEOUT = 3.0
SHAPES = {"embedding": (601, 256), "weight": (256, 256), "bias": (7,)}


def whole_state(job, step):
    generator = torch.Generator().manual_seed(job << 20 | step)
    tensors = {name: torch.rand(shape, generator=generator) for name, shape in SHAPES.items()}
    return {"stamp": torch.tensor([job, step]), **tensors}


def sharded(state):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return state | {
        name: distribute_tensor(state[name], mesh, [Shard(0)], src_data_rank=None)
        for name in SHAPES
    }


class Subject:
    """`saving` yields `save(step, whole, acknowledge)`; `restore` fills a whole state."""

    def __init__(self, root, options=None):
        self.root = root
        self.options = options
        self.keep_last = 2
        self.resume_step = None

    @contextlib.contextmanager
    def saving(self, resume):
        def save(step, whole, acknowledge):
            self.save(step, whole)
            acknowledge()

        yield save

    def newest_files(self):
        return sorted(path for path in self.newest_folder().iterdir() if path.is_file())

    def newest_folder(self):
        return Path(self.root)


class Shardkeep(Subject):
    @contextlib.contextmanager
    def saving(self, resume):
        def save(step, whole, acknowledge):
            # A job outlives its storage's troubles, so that the saves after them are tried too.
            with contextlib.suppress(shardkeep.StorageError, shardkeep.OutcomeUnknownError):
                future = checkpointer.save(step, sharded(whole))
                future.add_done_callback(lambda done: done.exception() or acknowledge())
            for tensor in whole.values():
                tensor.zero_()  # As training would, while the save is in flight.

        if self.options:  # On a busy machine, making the client alone outlasts our short timeout.
            client = fsspec.filesystem("s3", **self.options)
            client.exists(self.root)
            if dist.get_rank() == 0:
                client.mkdir(self.root)  # Which makes the bucket.
            dist.barrier()
        with shardkeep.Checkpointer(
            self.root, keep_last=self.keep_last, timeout=TIMEOUT, storage_options=self.options
        ) as checkpointer:
            if resume:
                checkpointer.resume(sharded(whole_state(0, 0)), step=self.resume_step)
            yield save

    def restore(self, state):
        shardkeep.restore(self.root, state, storage_options=self.options)

    def newest_folder(self):
        return Path(shardkeep.checkpoints(self.root)[-1].path)


class TorchSave(Subject):
    """Rank 0 writes the whole state over one file."""

    def save(self, step, whole):
        if dist.get_rank() == 0:
            torch.save(whole, f"{self.root}/state.pt")
        dist.barrier()

    def restore(self, state):
        state.update(torch.load(f"{self.root}/state.pt", weights_only=True))


class Dcp(Subject):
    """Every save goes to one directory."""

    def save(self, step, whole):
        dcp.save(sharded(whole), checkpoint_id=self.root)

    def restore(self, state):
        dcp.load(state, checkpoint_id=self.newest_folder(), no_dist=True)


class DcpByStep(Dcp):
    """A directory for each step. The last two are kept, and the highest finished one is read."""

    def save(self, step, whole):
        dcp.save(sharded(whole), checkpoint_id=f"{self.root}/{step:08d}")
        if dist.get_rank() == 0:
            for old in self._finished()[:-2]:
                shutil.rmtree(old, ignore_errors=True)

    def newest_folder(self):
        return self._finished()[-1]

    def _finished(self):
        return sorted(path.parent for path in Path(self.root).glob("*/.metadata"))


SUBJECTS = {
    "shardkeep": Shardkeep,
    "torch.save": TorchSave,
    "DCP": Dcp,
    "DCP-by-step": DcpByStep,
}
