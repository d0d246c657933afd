"""A program imports only the large libraries that it uses."""

import subprocess
import sys
import textwrap

from harness import torchrun


def run(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.check_output(command, env=torchrun.environment(), text=True)


def test_plain_tensors_need_no_more_of_torch_and_a_later_dtensor_is_known(tmp_path):
    printed = run(
        """
        import sys, torch
        before = set(sys.modules)
        import shardkeep.launch.preemption
        from shardkeep import *

        root, state = sys.argv[1], {"model": torch.nn.Linear(2, 2), "rng": RNG()}
        with Checkpointer(root) as checkpointer:
            checkpointer.save(1, state)
            checkpointer.resume(state)
        for name in (root + ".pt", root + ".safetensors"):
            export(root, name, only="model")
            restore(name, state["model"].state_dict())
        heavy = ("torch.distributed", "torch._dynamo", "torch.fx", "sympy")
        print(sorted(it for it in set(sys.modules) - before if it.startswith(heavy)))

        import torch.distributed as dist
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        weight = distribute_tensor(torch.arange(3), init_device_mesh("cpu", (1,)), [Shard(0)])
        save({"weight": weight}, root + "-sharded")
        print(load(root + "-sharded"))
        """,
        tmp_path / "run",
    )
    assert printed.splitlines() == ["[]", "{'weight': tensor([0, 1, 2])}"]
