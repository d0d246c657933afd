"""Real torchrun agents on loopback. Each stands for one node."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from harness import loopback

REPOSITORY = Path(__file__).parents[1]


def environment():
    """What a child process needs to import this tree and to stay on loopback."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY)]))
    quiet = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "PYTHONPATH": path}
    return os.environ | loopback.SETTINGS | quiet


class Agent:
    """One `torchrun` process. Leaving a `with` block kills it and its workers."""

    def __init__(self, *arguments, prefix=(), env=None):
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115
        command = [*prefix, sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
        self.process = subprocess.Popen(
            command,
            env=environment() | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def output(self):
        """What the agent and its workers have printed so far."""
        return Path(self._log.name).read_text(errors="replace")

    def wait(self, timeout=400):
        """The agent's exit status."""
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"torchrun did not end:\n{self.output}") from None

    def finish(self, timeout=400):
        """The output of an agent that must succeed."""
        assert self.wait(timeout) == 0, self.output
        return self.output

    def wait_for(self, text, timeout=400):
        deadline = time.monotonic() + timeout
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline
            if text in self.output:
                return
            assert not over, f"{text!r} never appeared:\n{self.output}"
            time.sleep(0.05)

    def kill(self):
        """Lose the node: the agent and all under it die at once."""
        if self.process.poll() is None:
            agent = psutil.Process(self.process.pid)
            agent.suspend()  # So that it starts no worker that the list would miss.
            for process in [*agent.children(recursive=True), agent]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._log.close()


def node(port, *command, nnodes="1", ranks=2, restarts=0, first=True, options=(), env=None):
    """Start an agent of the job that meets at `port`.

    The `first` one hosts the rendezvous, and has rank 0. torchrun ranks its agents by address and
    then by process id, which wraps around, so the others name loopback in a way that sorts later.
    """
    address = "127.0.0.1" if first else "localhost"
    settings = f"is_host={int(first)},last_call_timeout=2,keep_alive_interval=2"
    return Agent(
        *(f"--nnodes={nnodes}", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf={settings}"),
        *("--rdzv-id=test", f"--local-addr={address}", *options, *command),
        env=env,
    )


def run(ranks, *command, **options):
    """Run a script with its arguments on one node to a successful end, and return the output."""
    with node(loopback.free_port(), *command, ranks=ranks, **options) as agent:
        return agent.finish()
