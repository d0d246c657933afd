"""A program imports only the large libraries that it uses."""

import datetime
import subprocess
import sys
import textwrap

import pytest
import torch

import shardkeep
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
        heavy = ("torch.distributed", "torch._dynamo", "torch.fx", "sympy", "shardkeep.local_tier")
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
    first, *_gloo, last = printed.splitlines()
    assert (first, last) == ("[]", "{'weight': tensor([0, 1, 2])}")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    path = tmp_path_factory.mktemp("run")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "rng": shardkeep.RNG(),
        "notes": {"began": datetime.date(2026, 1, 1), "losses": [0.5] * 5000},
    }
    with shardkeep.Checkpointer(path) as checkpointer:
        checkpointer.save(1, state)
    return path


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("show {root}", "exp_avg_sq"),
        ("show {root} --only model/1 --json", "running_mean"),
        ("verify {root} --all", "intact"),
        ("cp {root} {other}", "Committed"),
    ],
)
def test_commands_that_need_no_tensor_do_not_import_torch(root, tmp_path, command, expected):
    printed = run(
        """
        import atexit, sys
        from shardkeep import cli

        atexit.register(lambda: print("torch" in sys.modules))
        cli.main()
        """,
        *(word.format(root=root, other=tmp_path) for word in command.split()),
    )
    assert expected in printed
    assert printed.splitlines()[-1] == "False"


def test_values_of_torchs_own_types_import_it_when_they_are_shown(tmp_path):
    values = {"dtype": torch.float16, "size": torch.Size([2]), "layout": torch.strided}
    shardkeep.save(values, tmp_path)
    printed = run("from shardkeep import cli; cli.main()", "show", tmp_path)
    assert all(it in printed for it in ("torch.float16", "torch.Size([2])", "'strided'"))
