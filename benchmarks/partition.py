"""Cut the network between two nodes in the middle of a save, and see what each side does.

    python -m benchmarks.partition

The nodes are two network namespaces, made here and removed at the end, with a link only to each
other. They share the disk. Needs Linux, root, `ip` and `nft`.
"""

import contextlib
import os
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import shardkeep
from harness.torchrun import Agent

TIMEOUT = 10
ADDRESSES = ("10.77.0.1", "10.77.0.2")
DROP_ALL = """table inet cut { chain input {
    type filter hook input priority 0; iifname "wire" drop; }; }"""


def weights(step):
    return torch.arange(1 << 20, dtype=torch.float32).reshape(2, -1) + step


def worker(folder):
    real_fsync = os.fsync

    def fsync_once_cut(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            print("inside the save")
            while not (folder / "cut").exists():
                time.sleep(0.01)
        real_fsync(descriptor)

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    piece = weights(0)[rank : rank + 1]
    state = {"weights": shardkeep.Sharded(piece, (2, 1 << 19), (rank, 0))}
    with shardkeep.Checkpointer(folder / "run", keep_last=1, timeout=TIMEOUT) as checkpointer:
        if resumed := checkpointer.resume(state):
            assert torch.equal(piece[0], weights(resumed.step)[rank])
            print(f"resumed step {resumed.step}")
        for step in range(resumed.step + 1 if resumed else 1, 3):
            piece += 1
            if (rank, step) == (1, 2):
                os.fsync = fsync_once_cut
            try:
                checkpointer.save(step, state)
                checkpointer.wait()
            except shardkeep.CheckpointError as error:
                seconds = time.time() - (folder / "cut").stat().st_mtime
                sys.exit(f"OUTCOME rank {rank}, {seconds:.1f} s: {type(error).__name__}: {error}")


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def two_hosts():
    hosts = [f"shardkeep-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            ip("netns", "add", host)
            stack.callback(ip, "netns", "delete", host)
        ip("-n", hosts[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", hosts[1])
        for host, address in zip(hosts, ADDRESSES, strict=True):
            ip("-n", host, "address", "add", f"{address}/30", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", host, "link", "set", device, "up")
        yield hosts


@contextlib.contextmanager
def job(hosts, folder, port):
    def agent(rank):
        return Agent(
            *("--nnodes=2", f"--node-rank={rank}", f"--master-addr={ADDRESSES[0]}"),
            *(f"--master-port={port}", "-m", "benchmarks.partition", folder),
            prefix=("ip", "netns", "exec", hosts[rank]),
            env={"GLOO_SOCKET_IFNAME": "wire"},
        )

    with agent(0) as first, agent(1) as second:
        yield first, second


def holds_only(root, step):
    assert [checkpoint.step for checkpoint in shardkeep.checkpoints(root)] == [step]
    assert torch.equal(shardkeep.load(root)["weights"], weights(step))
    print(f"The root holds step {step}, exact.")


def main():
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with job(hosts, folder, 29500) as agents:
            agents[1].wait_for("inside the save")
            for host in hosts:
                ip("netns", "exec", host, "nft", DROP_ALL)
            (folder / "cut").touch()
            print(f"Cut the link during the save of step 2, with timeout={TIMEOUT}.")
            for agent in agents:
                agent.wait_for("OUTCOME", 3 * TIMEOUT)
                print(agent.output.partition("OUTCOME ")[2].splitlines()[0])
            for rank, agent in enumerate(agents):
                assert agent.wait(120) != 0
                seconds = time.time() - (folder / "cut").stat().st_mtime
                print(f"The torchrun of node {rank} had failed by {seconds:.1f} s.")
        holds_only(folder / "run", 1)

        for host in hosts:
            ip("netns", "exec", host, "nft", "delete table inet cut")
        with job(hosts, folder, 29501) as agents:
            assert all("resumed step 1" in agent.finish() for agent in agents)
        print("Mended the link. Both nodes resumed step 1.")
        holds_only(folder / "run", 2)


if __name__ == "__main__":
    worker(Path(sys.argv[1])) if "RANK" in os.environ else main()
