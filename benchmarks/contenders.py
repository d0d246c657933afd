"""The checkpointers that are compared, and the hardware's limit, behind the same calls."""

import contextlib
import importlib.util
import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import _async_process_executor
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import shardkeep

CHUNK = 8 << 20
THREADS = 4


class Contender:
    """`start` returns when training could go on, with a function that waits for the whole save."""

    def prepare(self):
        """Do what the tool offers to make the first save quick, once the optimizer has state."""

    def copied(self):
        """A context for the optimizer's step, which must not run beside a save's copy."""
        return contextlib.nullcontext()

    def close(self):
        pass


class Hardware(Contender):
    """A copy into warm memory; and, of that memory, a direct write with fsync and a direct read."""

    name, syncs = "Hardware limit", True

    def __init__(self, workload, folder):
        self.workload = workload
        self.path = f"{folder}/raw-{dist.get_rank()}"
        memory = mmap.mmap(-1, workload.nbytes + -workload.nbytes % 4096, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        self.view = memoryview(memory)
        flat = torch.frombuffer(memory, dtype=torch.float32)[: workload.nbytes // 4]
        parts = flat.split([tensor.numel() for tensor in workload.locals])
        self.warm = [part.view_as(t) for part, t in zip(parts, workload.locals, strict=True)]
        os.makedirs(folder, exist_ok=True)

    def start(self, step):
        for target, tensor in zip(self.warm, self.workload.locals, strict=True):
            target.copy_(tensor)
        return self._write

    def _each_chunk(self, transfer):
        with ThreadPoolExecutor(THREADS) as pool:
            starts = range(0, len(self.view), CHUNK)
            moved = pool.map(lambda at: transfer(self.view[at : at + CHUNK], at), starts)
            assert sum(moved) == len(self.view)

    def _write(self):
        file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(file, 0, len(self.view))
        self._each_chunk(lambda chunk, at: os.pwrite(file, chunk, at))
        os.fsync(file)
        os.close(file)

    def restore(self, step):
        file = os.open(self.path, os.O_RDONLY | os.O_DIRECT)
        self._each_chunk(lambda chunk, at: os.preadv(file, [chunk], at))
        os.close(file)


class Shardkeep(Contender):
    name, syncs = "Shardkeep", True

    def __init__(self, workload, folder, **options):
        self.state = workload.state
        self.checkpointer = shardkeep.Checkpointer(folder, **options)
        self.checkpointer.resume(self.state)

    def start(self, step):
        self.checkpointer.save(step, self.state)
        return self.checkpointer.wait

    def restore(self, step):
        self.checkpointer.resume(self.state)

    def close(self):
        self.checkpointer.close()


class Unchecked(Shardkeep):
    name = "Shardkeep, check_finite=False"

    def __init__(self, workload, folder):
        super().__init__(workload, folder, check_finite=False)


class Overlapped(Shardkeep):
    name = "Shardkeep, overlap=True"

    def __init__(self, workload, folder):
        super().__init__(workload, folder, overlap=True)


class _Failed(Exception):
    """Stands for whatever error ends a job."""


@contextlib.contextmanager
def failing_job(root, **options):
    """A Checkpointer that ends as if a rank had died: it keeps its files, and flushes nothing."""
    with contextlib.suppress(_Failed), shardkeep.Checkpointer(root, **options) as checkpointer:
        yield checkpointer
        checkpointer.wait()
        checkpointer._session.channel.broken = shardkeep.RankLostError("A rank was killed.")
        raise _Failed


class DCP(Contender):
    name, syncs = "DCP, defaults", True

    def __init__(self, workload, folder):
        self.state, self.folder = workload.state, folder
        self.group = dist.new_group(backend="gloo")  # Its background thread uses collectives.

    def start(self, step):
        where = f"{self.folder}/{step}"
        return dcp.async_save(self.state, checkpoint_id=where, process_group=self.group).result

    def restore(self, step):
        dcp.load(self.state, checkpoint_id=f"{self.folder}/{step}")


class TunedDCP(DCP):
    """With a reused stager, cached plans and more threads."""

    name, overlaps = "DCP, tuned", False

    def __init__(self, workload, folder):
        super().__init__(workload, folder)
        cuda = workload.locals[0].is_cuda
        self.stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=cuda,
                use_shared_memory=self.overlaps,
                use_async_staging=self.overlaps,
                use_non_blocking_copy=cuda,
            )
        )
        if torch.__version__ < "2.13":  # 2.11 closes it in each save, and the next one fails.
            self.stager._state_dict_stager.close = lambda: None
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    def writer(self, where):
        return dcp.FileSystemWriter(where, thread_count=THREADS)

    def save(self, step, **options):
        return dcp.async_save(
            self.state,
            storage_writer=self.writer(f"{self.folder}/{step}"),
            planner=self.planner,
            async_stager=self.stager,
            process_group=self.group,
            **options,
        )

    def start(self, step):
        return self.save(step).result

    def close(self):
        self.stager.close()


class OverlappedDCP(TunedDCP):
    """It copies beside the next step into pinned, shared memory, and writes from a process."""

    name, overlaps, staging = "DCP, overlapped", True, None

    def start(self, step):
        os.environ["MASTER_ADDR"] = "127.0.0.1"  # For the group of its processes.
        response = self.save(step, async_checkpointer_type=AsyncCheckpointerType.PROCESS)
        self.staging = response.staging_completion
        return response.upload_completion.result

    def copied(self):
        if self.staging:
            self.staging.result()
        return super().copied()

    def close(self):
        super().close()
        _async_process_executor._CHECKPOINT_PROCESS = None  # It offers no other way to end it.


class RemoteDCP(TunedDCP):
    name = "DCP, fsspec"

    def __init__(self, workload, folder, storage_options):
        super().__init__(workload, folder)
        self.fsspec = importlib.import_module("torch.distributed.checkpoint._fsspec_filesystem")
        self.options = storage_options

    def writer(self, where):
        return self.fsspec.FsspecWriter(
            where, thread_count=THREADS, sync_files=False, **self.options
        )

    def restore(self, step):
        reader = self.fsspec.FsspecReader(f"{self.folder}/{step}", **self.options)
        dcp.load(self.state, storage_reader=reader)


class TorchSave(Contender):
    """Each rank's own pieces to a file of its own, which no other world size can read."""

    name, syncs = "torch.save", False

    def __init__(self, workload, folder):
        self.locals = workload.locals
        self.path = f"{folder}/rank-{dist.get_rank()}.pt"
        os.makedirs(folder, exist_ok=True)

    def start(self, step):
        torch.save(self.locals, self.path)
        return lambda: None

    def restore(self, step):
        for tensor, saved in zip(self.locals, torch.load(self.path, mmap=True), strict=True):
            tensor.copy_(saved)


class TorchCheckpointing(Contender):
    name, syncs, package = "torch_checkpointing", False, "torch_checkpointing"

    def __init__(self, workload, folder):
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        self.state, self.folder = workload.state, folder
        config = CheckpointManager.Config.with_async_save()
        staging = config.save.staging_config
        cuda = workload.locals[0].is_cuda  # Only there can the copy hide behind the next step.
        staging.use_pinned_memory = staging.use_non_blocking_copy = staging.use_async_staging = cuda
        # Its direct writes fail with EINVAL on ext4.
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
        self.manager = config.build()

    def _state_dicts(self):
        return {key: it if type(it) is dict else it.state_dict() for key, it in self.state.items()}

    def prepare(self):
        self.manager.prewarm_staging(self._state_dicts())

    def start(self, step):
        return self.manager.save(f"{self.folder}/{step}", self._state_dicts()).result

    def copied(self):
        return self.manager.lock()

    def restore(self, step):
        self.manager.load(f"{self.folder}/{step}", into=self.state)

    def close(self):
        self.manager.close()


class TorchSnapshot(Contender):
    """It cannot save a DTensor, so it gets each rank's own pieces, as `torch.save` does."""

    name, syncs, package = "TorchSnapshot", False, "torchsnapshot"

    def __init__(self, workload, folder):
        import torchsnapshot

        self.snapshots, self.folder = torchsnapshot.Snapshot, folder
        self.state = {"own": torchsnapshot.StateDict(enumerate(workload.locals))}

    def start(self, step):
        return self.snapshots.async_take(f"{self.folder}/{step}", self.state).wait

    def restore(self, step):
        self.snapshots(f"{self.folder}/{step}").restore(self.state)


def installed(*kinds):
    for kind in kinds:
        if not importlib.util.find_spec(kind.package):
            print(f"\n{kind.package} is not installed, so it is not measured.")
    return [kind for kind in kinds if importlib.util.find_spec(kind.package)]


def in_background(function):
    """Run it in a thread, and return a check of whether it has finished."""
    thread = threading.Thread(target=function)
    thread.start()
    return lambda: not thread.is_alive()
