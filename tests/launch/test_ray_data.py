"""Ray Data's shard in a state, in runs of a real TorchTrainer."""

import itertools
import json
import os
import signal
import warnings

import pytest
import torch
import torch.distributed as dist

import shardkeep
from harness import needs
from tests.support.ray_runs import RERUN, fit, local_cluster

# isort: split
import pyarrow as pa
import pyarrow.parquet as pq
import ray.data
import ray.train.torch

from shardkeep.launch.ray_train import RayCheckpointer

pytestmark = [pytest.mark.slow, RERUN]

if not hasattr(ray.train, "DatasetCheckpointConfig"):
    needs.missing("the Ray that the `ray-data` extra asks for")

ROWS = 96


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(cpus=6):
        yield


def with_ids(**datasets):
    configs = {name: ray.train.DatasetCheckpointConfig(id_column="id") for name in datasets}
    in_order = ray.data.ExecutionOptions(preserve_order=True)
    config = ray.train.DataConfig(
        execution_options=in_order, enable_shard_locality=False, dataset_checkpoint_configs=configs
    )
    return {"datasets": datasets, "dataset_config": config}


def of_all_ranks(ids):
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, ids)
    return sorted(itertools.chain(*shares))


def test_through_a_workers_death_and_a_lost_node_the_run_is_the_unbroken_one(cluster, tmp_path):
    def train(name, deaths):
        def function():
            torch.manual_seed(0)
            model = ray.train.torch.prepare_model(torch.nn.Linear(4, 1))
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
            shard, rank = ray.train.get_dataset_shard("train"), dist.get_rank()
            state = {"model": model, "optimizer": optimizer, "data": shard, "epoch": 0, "log": []}
            local = tmp_path / f"{name}-node-{rank}"
            with RayCheckpointer(local=local, timeout=120) as checkpointer:
                resumed = checkpointer.resume(state)
                step = resumed.step if resumed else 0
                if resumed and rank == 0:
                    is_fast = resumed.path.startswith(str(local))
                    (tmp_path / f"resumed-{step}").write_text(json.dumps(is_fast))
                for state["epoch"] in range(state["epoch"], 2):  # noqa: B020
                    for batch in shard.iter_torch_batches(batch_size=4):
                        inputs = (batch["id"][:, None] * torch.arange(1, 5)).sin()
                        (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
                        optimizer.step()
                        optimizer.zero_grad()
                        state["log"].append(of_all_ranks(batch["id"].tolist()))
                        step += 1
                        if step - 1 in deaths and not (tmp_path / f"resumed-{step - 1}").exists():
                            checkpointer.wait()
                            if rank == 1:
                                local.rename(tmp_path / f"lost-{step}")
                                os.kill(os.getpid(), signal.SIGKILL)
                            dist.barrier()
                        checkpointer.save(step, state, durable=False)

        data = with_ids(train=ray.data.range(ROWS, override_num_blocks=6))
        result = fit(function, 2, tmp_path / name, failures=len(deaths), data=data, num_to_keep=1)
        return shardkeep.load(result.checkpoint, only=["model", "log"])

    unbroken = train("unbroken", ())
    broken = train("broken", (5, 12))  # Within a block, and on the first epoch's last batch.
    assert [path.read_text() for path in tmp_path.glob("resumed-*")] == ["true", "true"]
    for epoch in (broken["log"][:12], broken["log"][12:]):
        assert sorted(itertools.chain(*epoch)) == list(range(ROWS))
    assert broken["log"] == unbroken["log"]
    torch.testing.assert_close(broken["model"], unbroken["model"], rtol=0, atol=0)


def test_each_row_comes_once_at_other_world_sizes_with_generated_ids(cluster, tmp_path):
    (tmp_path / "rows").mkdir()
    for part in range(4):
        rows = pa.table({"n": range(24 * part, 24 * part + 24)})
        pq.write_table(rows, tmp_path / f"rows/{part}.parquet", row_group_size=10)

    def life(workers, steps):
        def function():
            from shardkeep.launch._core import ray_data

            ray_data._ROWS_IN_A_FILE = 8
            state = {"data": (shard := ray.train.get_dataset_shard("train")), "seen": []}
            with RayCheckpointer(timeout=120) as checkpointer:
                checkpointer.resume(state)
                for batch in itertools.islice(shard.iter_batches(batch_size=6), steps):
                    state["seen"] += of_all_ranks(batch["n"].tolist())
                    checkpointer.save(len(state["seen"]), state)

        ids = ray.train.DatasetCheckpointConfig(id_column="row", generate_id_column=True)
        data = {
            "datasets": {"train": ray.data.read_parquet(tmp_path / "rows").map(lambda row: row)},
            "dataset_config": ray.train.DataConfig(dataset_checkpoint_configs={"train": ids}),
        }
        return shardkeep.load(fit(function, workers, tmp_path, data=data).checkpoint)["seen"]

    assert [len(life(2, 3)), len(life(3, 1))] == [36, 54]
    assert sorted(life(1, None)) == list(range(ROWS))
    assert not list(tmp_path.glob("run/ray_data_checkpoints/*/*"))


def test_a_rollback_into_an_earlier_epoch_and_the_loop_after_a_break(cluster, tmp_path):
    def function():
        def ids(count=None):
            batches = itertools.islice(shard.iter_batches(batch_size=8), count)
            return [it for batch in batches for it in batch["id"].tolist()]

        state = {"data": (shard := ray.train.get_dataset_shard("train"))}
        with RayCheckpointer() as checkpointer:
            checkpointer.resume(state)
            batches = iter(shard.iter_batches(batch_size=8))
            next(batches)
            checkpointer.save(1, state)
            next(batches)
            checkpointer.save(2, state)
            checkpointer.resume(state, step=1)
            with pytest.raises(shardkeep.UsageError, match="Leave that loop"):
                next(batches)
            assert ids(2) == list(range(8, 24))
            checkpointer.save(3, state)
            assert ids() == list(range(ROWS))
            checkpointer.resume(state, step=2)
            assert ids() == list(range(16, ROWS))
            checkpointer.save(4, state)

    data = with_ids(train=ray.data.range(ROWS, override_num_blocks=4))
    (position,) = shardkeep.load(fit(function, 1, tmp_path, data=data).checkpoint)["data"]
    assert (position["epoch"], position["rows"]) == (1, [])


def test_a_shard_whose_rows_would_start_again_is_refused_or_warned_of(cluster, tmp_path):
    def function():
        def refused(name, reason):
            with pytest.raises(shardkeep.UnsupportedStateError, match=reason):
                checkpointer.save(1, {"data": ray.train.get_dataset_shard(name)})

        warnings.simplefilter("error", shardkeep.CheckpointWarning)
        with RayCheckpointer() as checkpointer:
            refused("no_ids", "DatasetCheckpointConfig")
            refused("in_memory", "FromItems")
            refused("limited", "Limit")
            refused("shuffled", "RandomShuffle")
            checkpointer.save(1, {})
            begun = iter(ray.train.get_dataset_shard("begun").iter_batches(batch_size=2))
            next(begun)
            with pytest.warns(shardkeep.CheckpointWarning, match="begun is in the middle"):
                checkpointer.save(2, {})
            refused("begun", "Pass the state to `resume` before the loop")

            state = {"data": (shard := ray.train.get_dataset_shard("renumbered"))}
            checkpointer.save(3, state)
            next(batches := iter(shard.iter_batches(batch_size=2)))
            checkpointer.save(4, state)
            batches.close()
            checkpointer.resume(state)
            with pytest.raises(shardkeep.CheckpointError, match="has given a row again"):
                list(shard.iter_batches(batch_size=2))

    rows = ray.data.range(8)
    in_memory = ray.data.from_items([{"id": n} for n in range(8)])
    pq.write_table(pa.table({"n": range(8)}), tmp_path / "rows.parquet")
    data = with_ids(
        in_memory=in_memory,
        limited=rows.limit(4),
        shuffled=ray.data.read_parquet(tmp_path / "rows.parquet").random_shuffle(),
        begun=rows,
        renumbered=rows.map(lambda row: {"id": row["id"] + 100}),
    )
    data["dataset_config"].dataset_checkpoint_configs["shuffled"].generate_id_column = True
    data["datasets"]["no_ids"] = ray.data.range(8)
    assert fit(function, 1, tmp_path, data=data).metrics == {"step": 4}
