"""Cut the link between two of three nodes: `python -m tests.chaos.nodes.links`.

Each node is a network namespace with a port on one bridge, where the root's MinIO listens too. A
cut drops the packets between two ports and no others. It all lies inside private namespaces, and
goes with this process. Needs Linux, `ip` and MinIO.
"""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import shardkeep
from harness import loopback
from tests.chaos import namespaces
from tests.chaos.jobs import FORK
from tests.chaos.nodes import judge, reference
from tests.chaos.nodes.chain import Chain
from tests.chaos.nodes.cluster import NODES, Cluster
from tests.chaos.nodes.jobs import FOR_EVER

BRIDGE = "10.77.0.254"
TIMEOUT = 5
DEADLINE = 2 * TIMEOUT + 1
"""A save fails after `timeout` without progress, and clearing up may take as long again."""
# An all-reduce would wait at the cut before any save did.
PLAN = {"has_collective": False, "max_failures": 0, "durable_every": FOR_EVER}


def ip(line, *descriptors):
    subprocess.run(["ip", *line.split()], check=True, pass_fds=descriptors)


class WiredCluster(Cluster):
    def __init__(self, folder):
        hub = namespaces.this_network()
        ip("link add switch up type bridge")
        ip(f"address add {BRIDGE}/24 dev switch")
        self._networks = []
        for node in NODES:
            self._networks.append(namespaces.new_network())
            ip(f"link add wire type veth peer port{node} netns /proc/self/fd/{hub}", hub)
            ip(f"address add {self.address(node)}/24 dev wire")
            ip("link set wire up")
            namespaces.enter_network(hub)
            ip(f"link set port{node} master switch up")
        os.close(hub)
        super().__init__(folder, 8 << 20, is_isolated=True, host=BRIDGE)

    def address(self, node):
        return f"10.77.0.{node + 1}"

    def enter(self, node):
        namespaces.enter_network(self._networks[node])
        os.environ["GLOO_SOCKET_IFNAME"] = "wire"

    def cut(self, *nodes):
        """A bridge passes nothing between isolated ports. With no nodes, every link is whole."""
        for node in NODES:
            ip(f"link set port{node} type bridge_slave isolated {'on' if node in nodes else 'off'}")


def all_fail_in_time(job, since, nodes):
    """Unless the cut parts a rank from the Store, the error must name the link."""
    job.join()
    for event in sorted(job.events("ended"), key=lambda event: event.rank):
        seconds = event.time - since
        print(f"  Rank {event.rank} ended after {seconds:.1f} s: {event.error}: {event.text}")
        assert event.error and seconds < DEADLINE
        assert 0 in nodes or "The link between ranks 1 " in event.text


def resumes_exactly(chain, **plan):
    chain.cluster.cut()
    job = chain.start(**PLAN | plan)
    assert (verdict := chain.verdict()) in (judge.EXACT, judge.WARNED), verdict
    print(
        f"  With the link mended, all ranks resumed step {job.events('resumed')[0].step} exactly."
    )


def cut_during_fast_saves(chain, *nodes):
    job = chain.run_to_a_random_instant(least=3)
    chain.cluster.cut(*nodes)
    since, begun = time.monotonic(), max(event.step for event in job.events("begun"))
    print(f"Cut nodes {nodes[0]} and {nodes[1]} apart during fast saves, at step {begun}.")
    all_fail_in_time(job, since, nodes)
    assert max(event.step for event in job.events("saved")) <= begun


def cut_before_a_durable_save(chain):
    """The job's fourth save is durable, and its fifth is not."""
    job = chain.job
    step = job.events("resumed")[0].step + 4
    job.allow(3)
    assert job.wait_until(lambda: len(job.events("saved")) == 3 * len(NODES))
    chain.cluster.cut(1, 2)
    print(f"Cut nodes 1 and 2 apart before the durable save of step {step}.")
    since = time.monotonic()
    job.allow(4)
    assert job.wait_for_saves(4), job.events("ended")
    print(f"  It was acknowledged after {time.monotonic() - since:.1f} s. The next save is fast.")
    since = time.monotonic()
    job.allow()
    all_fail_in_time(job, since, (1, 2))
    assert max(event.step for event in job.events("saved")) == step
    for node in NODES:
        chain.wipe(node)
    print("  Wiped all three nodes, so that only the root has that step.")


def run(folder):
    if not namespaces.isolate():
        sys.exit("This system does not allow private namespaces.")
    cluster = WiredCluster(folder)
    chain = Chain(cluster, folder / "journal", reference.rows_for(256), TIMEOUT)
    try:
        print(f"Three nodes, timeout={TIMEOUT:g}. Rank 0, on node 0, hosts the Store.")
        chain.start(**PLAN)
        assert chain.verdict() == judge.AFRESH
        cut_during_fast_saves(chain, 1, 2)
        resumes_exactly(chain)
        cut_during_fast_saves(chain, 0, 1)
        resumes_exactly(chain, durable_every=4)
        cut_before_a_durable_save(chain)
        resumes_exactly(chain)
    finally:
        chain.end()
        cluster.root.kill()


def main():
    loopback.apply()
    torch.set_num_threads(1)
    sys.stdout.reconfigure(line_buffering=True)
    for module in ["torch._dynamo", shardkeep.Checkpointer.__module__, "s3fs"]:
        importlib.import_module(module)
    with tempfile.TemporaryDirectory(prefix="chaos-") as scratch:
        # Only a process with one thread, as after a fork, can be given namespaces.
        process = FORK.Process(target=run, args=(Path(scratch),))
        process.start()
        process.join()
    return process.exitcode


if __name__ == "__main__":
    sys.exit(main())
