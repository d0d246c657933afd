"""Real processes in a gloo group, kept between tests because importing torch takes seconds."""

import datetime
import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import time
import traceback
import warnings

import cloudpickle

from harness import gpu, loopback

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "harness.gpu",
        "torch",
        "torch.distributed.fsdp",
        "torch.distributed.tensor",
        "torch._dynamo",
        "shardkeep.checkpointer",
        "shardkeep.one_shot",
        "pytest",
    ]
)


class RankFailed(Exception):
    """A rank raised, or died. The text has its traceback."""


def _serve(pipe, rank, size, port, environment):
    gc.freeze()  # Or the first full collection would walk, and so copy, all that was preloaded.
    os.environ.update(environment)
    faulthandler.enable()
    import torch
    import torch.distributed as dist

    from shardkeep import CheckpointWarning

    torch.set_num_threads(1)
    warnings.simplefilter("error", CheckpointWarning)
    if gpu.KIND:
        torch.cuda.set_device(rank % torch.cuda.device_count())
    if gpu.KIND == "real" and gpu.backend(size) == "gloo":
        gpu.gather_through_the_host()
    dist.init_process_group(
        gpu.backend(size),
        init_method=f"tcp://127.0.0.1:{port}",
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=120),
    )
    while True:
        try:
            function, args = cloudpickle.loads(pipe.recv_bytes())
        except EOFError:
            os._exit(0)
        try:
            with gpu.by_default():
                reply = gpu.dumps((None, function(rank, *args)))
        except BaseException:
            reply = cloudpickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)


class Group:
    """`size` ranks. Rank 0 hosts the Store. Use a group of your own if a rank is to die."""

    def __init__(self, size):
        port = loopback.free_port()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            process = _context.Process(
                target=_serve, args=(theirs, rank, size, port, loopback.SETTINGS)
            )
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def start(self, function, *args):
        for pipe in self.pipes:
            pipe.send_bytes(gpu.dumps((function, args)))

    def results(self, timeout=300, dead=()):
        """What each rank returned. Those in `dead` are not waited for, and give None."""
        results = [None] * len(self.pipes)
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes) if rank not in dead}
        deadline = time.monotonic() + timeout
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
            if not ready:
                raise RankFailed(f"ranks {sorted(waiting.values())} hang")
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    failure, results[rank] = cloudpickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    failure = "the process died"
                if failure:
                    raise RankFailed(f"rank {rank}: {failure}")
        return results

    def run(self, function, *args, **options):
        """Call `function(rank, *args)` on every rank. It may be a closure."""
        self.start(function, *args)
        return self.results(**options)

    def close(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Groups:
    """One group of each size, started when first used and replaced after a failure."""

    def __init__(self):
        self._groups = {}

    def run(self, size, function, *args):
        if size not in self._groups:
            self._groups[size] = Group(size)
        try:
            return self._groups[size].run(function, *args)
        except BaseException:
            self._groups.pop(size).close()
            raise

    def close(self):
        while self._groups:
            self._groups.popitem()[1].close()
