"""Jobs of several real torchrun agents."""

import itertools
import json
import re
import signal
import subprocess
import sys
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
    port = loopback.free_port()
    command = EXAMPLES / "train_nodes.py", tmp_path, "--save-every", 10**9, "--steps"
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
    assert len(list(tmp_path.glob("step-*"))) == len(list(tmp_path.glob("writers/*-*"))) == 1

    steps = saved.step + 3
    output = torchrun.run(2, *command, steps)
    assert f"resumed step {saved.step}: saved by 4 ranks, now 2" in output

    loaded = shardkeep.load(tmp_path, step=steps, only="model")
    torch.testing.assert_close(loaded, unbroken_run(steps)[2], atol=1e-4, rtol=0)


def test_from_2_ranks_to_3_to_1_through_kills_the_samples_and_losses_are_the_unbroken_runs(
    tmp_path,
):
    port, watcher = loopback.free_port(), Path(__file__).with_name("watched_example.py")
    example = EXAMPLES / "train_nodes.py", tmp_path / "run", "--steps", 51, "--save-every", 10

    def node(first=False):
        options = {"nnodes": "1:3", "ranks": 1, "restarts": 8, "first": first, "env": FRESH_STORE}
        return torchrun.node(port, watcher, tmp_path, *example, **options)

    with node(first=True) as first, node() as second:
        first.wait_for("2 ranks wait to be killed")
        with node() as third:  # torchrun ends the two workers to let it in.
            first.wait_for("3 ranks wait to be killed")
            (tmp_path / "may finish").touch()
            second.kill()
            third.kill()
            output = first.finish()
    resumes = re.findall(r"resumed step (\d+): saved by (\d) ranks, now (\d)", output)
    assert resumes[0] == ("10", "2", "3") and resumes[-1] == ("40", "3", "1"), output

    # A kill undoes the steps since the last save. Those that count are the last of each number.
    samples = {step: [] for step in range(1, 52)}
    for size, steps in {2: range(1, 11), 3: range(11, 41), 1: range(41, 52)}.items():
        for rank, step in itertools.product(range(size), steps):
            samples[step] += json.loads((tmp_path / f"{size}-{rank}-{step}").read_text())
    batches, losses, weights = unbroken_run(51)
    assert [sorted(batch) for batch in samples.values()] == batches
    for epoch in range(3):
        seen = [it for step in range(1, 18) for it in samples[17 * epoch + step]]
        assert len(seen) == len(set(seen)) == 1025
    printed = re.findall(r"step (\d+): loss (\S+)", output)
    assert {int(step) for step, _ in printed} == set(samples)
    for step, loss in printed:
        assert float(loss) == pytest.approx(losses[int(step) - 1], rel=1e-5, abs=1e-5)
    loaded = shardkeep.load(tmp_path / "run", step=51, only="model")
    torch.testing.assert_close(loaded, weights, atol=1e-5, rtol=0)


def unbroken_run(steps):
    """`train_nodes.py` in one plain process: each step's samples and mean loss, and the weights."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.GELU(), torch.nn.Linear(256, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    samples = torch.randn(1025, 32, generator=torch.Generator().manual_seed(0))
    loader = shardkeep.ElasticDataLoader(samples, global_batch_size=64, shuffle=True)
    batches, losses = [], []
    for inputs in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        loss = (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        batches.append(sorted(inputs.sum(1, dtype=torch.float64).tolist()))
        losses.append(loss.item())
    return batches, losses, model.state_dict()


SLURM_COMMANDS = {
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "scontrol $*"; fi',
    "srun": 'echo $$ > "$JOB/task"; echo "srun $1 $2"; shift 2; exec "$@"',
    "scancel": 'kill -"${1#--signal=}" "$(cat "$JOB/task")"',
    # The real one, with one rank on a CPU, and a free port.
    "torchrun": 'set -- "${@/#gpu/1}"; exec "$PYTHON" -m torch.distributed.run '
    '--local-addr=127.0.0.1 --rdzv-conf=is_host=1 "${@/%:29400/:$PORT}"',
}


def test_the_slurm_script_saves_and_requeues_at_the_time_limit(tmp_path):
    for name, body in SLURM_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    script, environment = EXAMPLES / "slurm.sbatch", torchrun.environment()
    cpus = re.search(r"#SBATCH --cpus-per-task=(\d+)", script.read_text())[1]
    environment |= {"SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "SLURM_CPUS_PER_TASK": cpus}
    environment |= {"JOB": str(tmp_path), "PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"PATH": f"{tmp_path}:{environment['PATH']}", "PORT": str(loopback.free_port())}
    command = ["bash", script, tmp_path / "run", "--steps=1000000", "--save-every=1000000"]
    options = {"cwd": EXAMPLES.parent, "env": environment, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as job:
        assert next(job.stdout) == f"srun --cpus-per-task {cpus}\n"
        assert any(line.startswith("step 2:") for line in job.stdout)
        job.send_signal(signal.SIGUSR1)
        assert job.stdout.read().endswith("scontrol requeue 7\n")
    assert shardkeep.verify(tmp_path / "run").step >= 2
