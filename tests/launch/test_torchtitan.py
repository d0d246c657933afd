"""The example manager, on state that is shaped as torchtitan's. Only two imports are stood in for.

The first checkpoint of each run is written by DCP, in the form that torchtitan gives it.
`torchtitan_trial.py` runs the same manager in torchtitan itself.
"""

import dataclasses
import os
import pickle
import runpy
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardkeep
from harness.torchrun import REPOSITORY
from shardkeep.common import launcher

FLAT = dcp_state.StateDictOptions(flatten_optimizer_state_dict=True)


class BaseManager:
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config:
        enable: bool = True
        folder: str = "checkpoint"
        interval: int = 2
        keep_latest_k: int = 2
        exclude_from_loading: tuple = ()
        initial_load_path: str | None = None
        initial_load_model_only: bool = True
        initial_load_in_hf: bool = False
        last_save_in_hf: bool = False
        enable_first_step_checkpoint: bool = False
        load_only: bool = False


def manager_of(job, folder, **options):
    files = SimpleNamespace(listdir=os.listdir, **vars(os.path))
    stand_ins = {
        "torchtitan.components.checkpointer": SimpleNamespace(BaseCheckpointManager=BaseManager),
        "torchtitan.tools": SimpleNamespace(filesystem=files),
    }
    with mock.patch.dict(sys.modules, stand_ins):
        example = runpy.run_path(str(REPOSITORY / "examples/torchtitan_manager.py"))
    return example["ShardkeepManager"](
        example["ShardkeepManager"].Config(**options),
        dataloader=job.loader,
        model_parts=job.parts,
        optimizers=job.optimizers,
        lr_schedulers=job.schedule,
        states={"train_state": job.progress},
        sd_adapter=None,
        base_folder=str(folder),
    )


class Block(torch.nn.Module):
    """Its state dict has two whole halves in place of one sharded parameter, as a fused QKV's."""

    def __init__(self):
        super().__init__()
        self.fused, self.out = (torch.nn.Linear(8, 8, bias=False) for _ in range(2))
        self.register_state_dict_post_hook(Block.split)
        self.register_load_state_dict_pre_hook(Block.join)

    def forward(self, inputs):
        return self.out(self.fused(inputs).tanh())

    def split(self, entries, prefix, _):
        fused = entries.pop(f"{prefix}fused.weight")
        whole = fused.redistribute(placements=[dist.tensor.Replicate()] * fused.device_mesh.ndim)
        entries[f"{prefix}q.weight"], entries[f"{prefix}k.weight"] = (
            half.clone() for half in whole.chunk(2)
        )

    def join(self, entries, prefix, *_):
        halves = [entries.pop(f"{prefix}{name}.weight") for name in "qk"]
        entries[f"{prefix}fused.weight"] = torch.cat(halves)


class Optimizers:
    """One for each stage, behind a flat state dict. Asking a fresh one for that steps it."""

    def __init__(self, parts):
        self.pairs = [(part, torch.optim.AdamW(part.parameters())) for part in parts]

    def state_dict(self):
        each = (dcp_state.get_optimizer_state_dict(*pair, options=FLAT) for pair in self.pairs)
        return {key: value for entries in each for key, value in entries.items()}

    def load_state_dict(self, state):
        for pair in self.pairs:
            dcp_state.set_optimizer_state_dict(*pair, state, options=FLAT)


class Loader:
    """Its position is pickled, under a key that names its data-parallel rank."""

    def __init__(self, rank):
        self.key, self.position = f"dp_rank_{rank}", 100 * rank

    def state_dict(self):
        return {self.key: pickle.dumps(self.position), "world_size": 2}

    def load_state_dict(self, state):
        self.position = pickle.loads(state[self.key])


class Counts(SimpleNamespace):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Job:
    """Four layers on two ranks. A pipeline has two stages on each, and each trains by itself."""

    def __init__(self, layout):
        sizes = [2 if name == layout else 1 for name in ("pp", "fsdp", "tp")]
        mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("pp", "fsdp", "tp"))
        torch.manual_seed(0)
        blocks = {str(number): Block() for number in range(4)}
        for block in blocks.values():
            if layout == "tp":
                plan = {"fused": ColwiseParallel(), "out": RowwiseParallel()}
                parallelize_module(block, mesh["tp"], plan)
            fully_shard(block, mesh=mesh["fsdp"])
        stages = ["02", "13"][dist.get_rank()] if layout == "pp" else ["0123"]
        self.parts = [torch.nn.ModuleDict({name: blocks[name] for name in it}) for it in stages]
        self.optimizers, self.loader = Optimizers(self.parts), Loader(mesh.get_local_rank("fsdp"))
        self.schedule, self.progress = Counts(last_epoch=0), Counts(step=0)

    def train(self, until, manager=None):
        while self.progress.step < until:
            self.progress.step += 1
            self.schedule.last_epoch += 1
            self.loader.position += 1
            for part, optimizer in self.optimizers.pairs:
                inputs = torch.full((2, 8), self.loader.position / 100)
                sum(block(inputs).sum() for block in part.values()).backward()
                optimizer.param_groups[0]["lr"] = 0.1 / self.schedule.last_epoch
                optimizer.step()
                optimizer.zero_grad()
            if manager:
                manager._save(self.progress.step)
        if manager:
            manager._close()
        return self

    def save_as_torchtitan(self, folder):
        weights = {key: it for part in self.parts for key, it in part.state_dict().items()}
        rest = {"optimizer": self.optimizers, "dataloader": self.loader}
        rest |= {"lr_scheduler": self.schedule, "train_state": self.progress}
        dcp.save(weights | rest, checkpoint_id=folder / f"checkpoint/step-{self.progress.step}")

    def weights(self):
        return [it.to_local().detach() for part in self.parts for it in part.parameters()]


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def loaded(layout, folder, step=-1, **options):
    job = Job(layout)
    manager = manager_of(job, folder, **options)
    assert manager._load(step)
    return job, manager


@pytest.mark.parametrize("layout", ["fsdp", "tp", "pp"])
def test_a_run_moves_over_from_dcp_resumes_and_ends_as_one_that_never_stopped(
    ranks, tmp_path, layout
):
    def run(rank):
        Job(layout).train(2).save_as_torchtitan(tmp_path)
        (tmp_path / "checkpoint/step-3").mkdir(exist_ok=True)  # A save that did not finish.
        for start, until in [(2, 5), (4, 9)]:
            job, manager = loaded(layout, tmp_path)
            assert job.progress.step == start
            job.train(until, manager)
        assert_equal(job.weights(), Job(layout).train(9).weights())

    ranks.run(2, run)
    assert [it.step for it in shardkeep.checkpoints(tmp_path / "checkpoint/shardkeep")] == [6, 8]


def test_the_options_for_loading_mean_what_they_do_in_torchtitan(ranks, tmp_path):
    def run(rank):
        def start(folder, step=-1, **options):
            job, manager = loaded("fsdp", folder, step, **options)
            manager._close()
            return job

        first = Job("fsdp")
        manager = manager_of(first, tmp_path, enable_first_step_checkpoint=True, keep_latest_k=0)
        assert not manager._load()
        first.train(3, manager).save_as_torchtitan(tmp_path)
        assert [start(tmp_path, step).progress.step for step in (-1, 1, 3)] == [2, 1, 3]
        job = start(tmp_path, exclude_from_loading=["dataloader"])
        assert (job.progress.step, job.loader.position) == (2, 100 * rank)
        job = start(tmp_path / "new", initial_load_path=str(tmp_path / "checkpoint/step-3"))
        assert job.progress.step == 0
        assert_equal(job.weights(), first.weights())
        with pytest.raises(shardkeep.UsageError, match="last_save_in_hf"):
            manager_of(job, tmp_path, last_save_in_hf=True)

    ranks.run(2, run)


@pytest.mark.parametrize("healthy_step", [0, 2])
def test_a_diverged_run_goes_on_from_its_last_healthy_step(ranks, tmp_path, healthy_step):
    def run(rank):
        job = Job("fsdp").train(healthy_step)
        manager = manager_of(job, tmp_path)
        manager._save(healthy_step)
        job.weights()[1].fill_(torch.nan)
        with pytest.warns(shardkeep.CheckpointWarning, match=r"diverged: model/0\.out\.weight"):
            job.train(8, manager)
        with pytest.warns(shardkeep.CheckpointWarning, match=f"Fell back to step {healthy_step}"):
            job, manager = loaded("fsdp", tmp_path)
        assert_equal(job.train(5, manager).weights(), Job("fsdp").train(5).weights())

    ranks.run(2, run)


@pytest.mark.parametrize("load_step", [0, 2])
def test_a_restart_does_not_go_back_to_load_step(ranks, tmp_path, load_step):
    def launch(restarts):
        slurm = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
        with mock.patch.dict(os.environ, slurm), mock.patch.object(launcher, "_PROCESS", restarts):
            return loaded("fsdp", tmp_path, load_step)

    def run(rank):
        job = Job("fsdp").train(load_step)
        manager = manager_of(job, tmp_path)
        manager._save(load_step)
        manager._close()
        job, manager = launch(0)
        job.train(8, manager)
        with pytest.warns(shardkeep.CheckpointWarning, match="does not go back again"):
            job, manager = launch(1)
        assert job.progress.step == 8
        assert_equal(job.train(9, manager).weights(), Job("fsdp").train(9).weights())

    ranks.run(2, run)


def test_a_run_whose_only_record_is_damaged_does_not_start_again(ranks, tmp_path):
    def train(rank):
        job = Job("fsdp")
        job.train(2, manager_of(job, tmp_path))

    def restart(rank):
        manager = manager_of(Job("fsdp"), tmp_path)
        with pytest.raises(shardkeep.CorruptCheckpointError), warnings.catch_warnings():
            warnings.simplefilter("ignore", shardkeep.CheckpointWarning)
            manager._load()
        manager._close()

    ranks.run(2, train)
    (record,) = tmp_path.glob("checkpoint/shardkeep/*/commit.msgpack")
    record.write_bytes(record.read_bytes()[:-1])
    ranks.run(2, restart)
