"""Jobs of two real torchrun agents."""

import signal
import subprocess
from pathlib import Path

import pytest
import torch

import shardkeep
from harness import loopback, torchrun

pytestmark = pytest.mark.slow

EXAMPLES = torchrun.REPOSITORY / "examples"
FRESH_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def test_a_job_that_loses_a_worker_and_then_a_node_in_a_save_resumes_by_itself(tmp_path):
    port = loopback.free_port()
    command = (Path(__file__).with_name("faulty_worker.py"), tmp_path, port)

    def node(name):
        env = {"NODE": name, **FRESH_STORE}
        first = name == "first"
        return torchrun.node(port, *command, nnodes="1:2", restarts=8, first=first, env=env)

    with node("first") as first, node("second") as second:
        second.wait_for("inside the save of step 4")
        second.kill()
        first.finish()

    lives = (tmp_path / "lives").read_text().splitlines()
    assert list(dict.fromkeys(lives)) == ["4 0", "4 1", "2 3"]  # World size, and step resumed.
    found = shardkeep.checkpoints(tmp_path / "run")
    assert [(c.step, c.world_size) for c in found] == [(1, 4), (2, 4), (3, 4), (4, 2), (5, 2)]
    assert len(list((tmp_path / "run").glob("step-*"))) == 5
    expected = torch.arange(64.0 * 64).reshape(64, 64)
    for checkpoint in found:
        expected = expected * 2 + checkpoint.step
        assert torch.equal(shardkeep.load(checkpoint.path)["weights"], expected)


def test_two_nodes_save_one_checkpoint_when_one_is_preempted_and_one_node_continues(tmp_path):
    port, command = loopback.free_port(), (EXAMPLES / "train_nodes.py", tmp_path, "--steps")
    with (
        torchrun.node(port, *command, 10**9, nnodes="2") as first,
        torchrun.node(port, *command, 10**9, nnodes="2", first=False) as second,
    ):
        second.wait_for("step 10:")
        second.process.send_signal(signal.SIGTERM)
        assert second.wait() != 0 and first.wait() != 0  # Unfinished work is no success.
        assert "exitcode: 143" in first.output, first.output

    (saved,) = shardkeep.checkpoints(tmp_path)
    assert saved.world_size == 4 and shardkeep.verify(tmp_path) == saved
    assert len(list(tmp_path.glob("step-*"))) == len(list(tmp_path.glob("writers/*"))) == 1

    steps = saved.step + 3
    output = torchrun.run(2, *command, steps)
    assert f"resumed step {saved.step}: saved by 4 ranks, now 2" in output

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.GELU(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(1, steps + 1):
        inputs = torch.randn(48, 32, generator=torch.Generator().manual_seed(step))
        (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    loaded = shardkeep.load(tmp_path, step=steps, only="model")
    torch.testing.assert_close(loaded, model.state_dict(), atol=1e-4, rtol=0)


def test_the_slurm_script_parses():
    assert subprocess.run(["bash", "-n", EXAMPLES / "slurm.sbatch"]).returncode == 0
