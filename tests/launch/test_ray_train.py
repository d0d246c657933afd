"""A real TorchTrainer on one local Ray instance."""

import errno
import json
import os
import runpy
import signal
import threading
from pathlib import Path

import pytest
import torch

import shardkeep
from harness import clouds, needs, torchrun
from tests.support.ray_runs import RERUN, fit, local_cluster, ray, reports

# isort: split
import pyarrow.fs

from shardkeep.launch.ray_train import RayCheckpointer

pytestmark = [pytest.mark.slow, RERUN]


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(cpus=3):
        yield


def network():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def train_one(model, optimizer, step):
    """Every rank has the same batch, so the mean of two gradients is exactly one process's."""
    loss = model(torch.randn(4, 8, generator=torch.Generator().manual_seed(step))).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def reference(steps):
    model, optimizer = network()
    return {n: train_one(model, optimizer, n).item() for n in range(1, steps + 1)}, model


def test_a_worker_dies_between_commit_and_report_and_the_run_goes_on(cluster, tmp_path):
    died = tmp_path / "died"

    def train(steps):
        def function():
            model, optimizer = network()
            model = ray.train.torch.prepare_model(model)
            state = {"model": model, "optimizer": optimizer}
            with RayCheckpointer(timeout=60) as checkpointer:
                resumed = checkpointer.resume(state)
                for step in range(resumed.step + 1 if resumed else 1, steps + 1):
                    metrics = {"loss": train_one(model, optimizer, step)}
                    if step == 3 and not died.exists() and torch.distributed.get_rank() == 1:
                        shardkeep.Checkpointer.save(checkpointer, step, state).result()
                        died.touch()
                        os.kill(os.getpid(), signal.SIGKILL)
                    checkpointer.save(step, state, metrics=metrics)

        return function

    losses, model = reference(7)
    result = fit(train(5), 2, tmp_path, failures=1)
    assert died.exists()
    assert reports(result) == [{"step": n, "loss": losses[n]} for n in range(1, 6)]

    result = fit(train(7), 1, tmp_path)
    assert reports(result) == [{"step": n, "loss": losses[n]} for n in range(1, 8)]
    folders = sorted(str(path) for path in (tmp_path / "run").iterdir() if path.is_dir())
    tracked = [checkpoint.path for checkpoint, _ in result.best_checkpoints]
    assert folders == [*tracked, str(tmp_path / "run/writers")]
    assert [c.world_size for c in shardkeep.checkpoints(tmp_path / "run")] == [2] * 5 + [1] * 2
    weights = shardkeep.load(result.checkpoint, only="model")
    torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=0)


def test_on_s3_ray_prunes_by_score_and_the_driver_exports(cluster, bucket, tmp_path):
    url, options = bucket
    filesystem = pyarrow.fs.S3FileSystem(
        access_key=options["key"],
        secret_key=options["secret"],
        endpoint_override=options["endpoint_url"],
        region="us-east-1",
    )

    def function():
        with RayCheckpointer() as checkpointer:
            for step, score in enumerate([5, 1, 4, 2, 3], 1):
                state = {"weights": torch.arange(1000.0) * step}
                checkpointer.save(step, state, metrics={"score": score})
        with RayCheckpointer() as checkpointer:  # A second one reports nothing again.
            assert checkpointer.resume(state).step == 5

    keep = {"num_to_keep": 2, "checkpoint_score_attribute": "score"}
    path = url.removeprefix("s3://")
    result = fit(function, 2, path, filesystem, checkpoint_score_order="min", **keep)
    found = shardkeep.checkpoints(f"{url}/run", storage_options=options)
    assert [c.step for c in found] == [2, 4, 5]  # The two best, and the latest.
    assert [metrics["step"] for metrics in (*reports(result), result.metrics)] == [4, 2, 5]
    shardkeep.export(result.checkpoint, tmp_path / "last.pt")
    assert torch.equal(torch.load(tmp_path / "last.pt")["weights"], torch.arange(1000.0) * 5)
    best = result.get_best_checkpoint("score", "min")
    assert torch.equal(shardkeep.load(best)["weights"], torch.arange(1000.0) * 2)


@pytest.mark.parametrize("step", [None, 2])
def test_saves_stay_in_the_background_and_only_intact_commits_are_reported(cluster, tmp_path, step):
    with shardkeep.Checkpointer(tmp_path / "run") as earlier:
        _, intact, damaged = [earlier.save(n, {"n": n}).result() for n in (1, 2, 3)]
    next(Path(damaged.path).glob("*.shard")).unlink()

    def function():
        def reported():
            return [report.metrics["step"] for report in ray.train.get_all_reported_checkpoints()]

        with RayCheckpointer() as checkpointer:
            seen = [checkpointer.resume({"n": 0}, step=step).step, reported()]
            release, fsync = threading.Event(), os.fsync
            checkpointer.save(4, {"n": 4}).result()
            os.fsync = lambda descriptor: (release.wait(100), fsync(descriptor))
            seen.append(checkpointer.save(5, {"n": 5}).done())
            release.set()
        (tmp_path / "seen").write_text(json.dumps([*seen, reported()]))

        def full_disk(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

        os.fsync = full_disk
        RayCheckpointer().save(6, {"n": 6})  # Nothing waits for this save but its report.

    with pytest.raises(ray.train.TrainingFailedError, match="No space"):
        fit(function, 1, tmp_path, num_to_keep=1)
    assert [c.step for c in shardkeep.checkpoints(tmp_path / "run")][-1] == 5
    assert json.loads((tmp_path / "seen").read_text()) == [intact.step, [2], False, [5]]


def test_under_max_failures_no_failed_or_skipped_save_is_reported(cluster, tmp_path):
    def function():
        def full_disk(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

        def save(step, syncs):
            os.fsync = syncs if torch.distributed.get_rank() == 1 else fsync
            return checkpointer.save(step, {"n": shardkeep.PerRank(step)}, metrics={"n": step})

        def stalled(descriptor):
            release.wait(200)
            fsync(descriptor)

        release, fsync = threading.Event(), os.fsync
        try:
            raise MemoryError("The batch was too large, so the run starts with a smaller one.")
        except MemoryError:
            with RayCheckpointer(max_failures=2) as checkpointer:
                save(0, fsync)
        assert len(ray.train.get_all_reported_checkpoints()) == 1
        checkpointer = RayCheckpointer(max_failures=2)
        save(1, fsync).result()
        assert "No space" in str(save(2, full_disk).exception())
        slow = save(3, stalled)
        assert "was not saved" in str(save(4, stalled).exception())
        release.set()
        slow.result()
        save(5, fsync)
        checkpointer.wait()
        save(6, full_disk).exception()
        seen = [report.metrics for report in ray.train.get_all_reported_checkpoints()]
        (tmp_path / f"seen-{torch.distributed.get_rank()}").write_text(json.dumps(seen))
        torch.distributed.barrier()
        checkpointer.close()

    with pytest.raises(ray.train.TrainingFailedError, match="No space"):
        fit(function, 2, tmp_path)
    seen = json.loads((tmp_path / "seen-0").read_text())
    assert seen == [{"step": n, "n": n} for n in (0, 1, 3, 5)]
    assert [c.step for c in shardkeep.checkpoints(tmp_path / "run")] == [0, 1, 3, 5]


def test_with_local_ray_hears_of_each_commit_in_the_root_and_of_no_other(cluster, tmp_path):
    def function():
        rank, state = torch.distributed.get_rank(), {"n": 0}
        with RayCheckpointer(local=tmp_path / f"node-{rank}", timeout=60) as checkpointer:
            resumed = checkpointer.resume(state)
            for step in {0: range(1, 6), 5: range(6, 9), 8: ()}[state["n"]]:
                checkpointer.save(step, {"n": step}, metrics={"n": step}, durable=step == 3)
                checkpointer.wait()
            if not resumed:
                raise RuntimeError("The first attempt fails, and flushes step 5 as it closes.")
            if resumed.step == 5:
                ray.train.get_all_reported_checkpoints()
                torch.distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)  # The third attempt only flushes step 8.

    steps = [1, 3, 5, 6, 8]  # Each job's first save is flushed, and so is its last.
    assert reports(fit(function, 2, tmp_path, failures=2)) == [{"step": n, "n": n} for n in steps]
    assert [c.step for c in shardkeep.checkpoints(tmp_path / "run")] == steps


def steps_in(root):
    return [int(path.name.split("-")[1]) for path in sorted(root.glob("step-*"))]


def test_rays_pruning_spares_a_pin_until_it_is_given_back(cluster, tmp_path):
    def function():
        def save(step):
            saved = checkpointer.save(step, {"n": step}).result()
            ray.train.get_all_reported_checkpoints()  # Ray has then pruned.
            return saved

        with RayCheckpointer() as checkpointer:
            shardkeep.pin(save(1))
            shardkeep.pin(second := save(2))
            Path(save(3).path, "notes.txt").write_text("Ray deletes whole directories.")
            save(4)
            assert steps_in(tmp_path / "run") == [1, 2, 4]
            shardkeep.unpin(second)
            save(5)

    assert reports(fit(function, 1, tmp_path, num_to_keep=1)) == [{"step": 5}]
    assert steps_in(tmp_path / "run") == [1, 5]
    assert shardkeep.load(tmp_path / "run", step=1) == {"n": 1}


@pytest.mark.parametrize("has_local", [False, True])
def test_diverged_saves_displace_no_healthy_one_and_a_restart_goes_back(
    cluster, tmp_path, has_local
):
    root, seen = tmp_path / "run", tmp_path / "seen"

    def function():
        model, optimizer = network()
        state = {"model": model, "optimizer": optimizer}
        local = tmp_path / f"node-{torch.distributed.get_rank()}" if has_local else None
        with RayCheckpointer(local=local, timeout=60) as checkpointer:
            resumed = checkpointer.resume(state)
            for step in range(resumed.step + 1 if resumed else 1, 9 if resumed else 7):
                train_one(model, optimizer, step)
                if step == 3 and not resumed:
                    model[0].weight.data[0, 0] = torch.nan
                checkpointer.save(step, state)
            checkpointer.wait()
            known = [it.metrics["step"] for it in ray.train.get_all_reported_checkpoints()]
            if torch.distributed.get_rank() == 0:
                with seen.open("a") as file:
                    print(resumed and resumed.step, known, steps_in(root), file=file)
            torch.distributed.barrier()
            if not resumed:
                raise FloatingPointError("The loss is NaN.")

    result = fit(function, 2, tmp_path, failures=1, num_to_keep=1)
    assert seen.read_text().splitlines() == ["None [2] [2, 6]", "2 [8] [8]"]
    weights = shardkeep.load(result.checkpoint, only="model")
    torch.testing.assert_close(weights, reference(8)[1].state_dict(), rtol=0, atol=0)


def test_rays_restart_does_not_repeat_a_rollback_but_another_fit_does(cluster, tmp_path):
    with shardkeep.Checkpointer(tmp_path / "run") as earlier:
        for step in (1, 2, 3):
            earlier.save(step, {"n": step})

    def function():
        with RayCheckpointer() as checkpointer:
            resumed = checkpointer.resume({"n": 0}, step=1)
            with (tmp_path / "resumed").open("a") as file:
                print(resumed.step, file=file)
            checkpointer.save(resumed.step + 10, {"n": 0})
        if not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise RuntimeError("The first attempt fails, as if its node were lost.")

    assert fit(function, 1, tmp_path, failures=1).metrics == {"step": 21}
    assert fit(function, 1, tmp_path).metrics == {"step": 11}
    assert (tmp_path / "resumed").read_text().split() == ["1", "11", "1"]


def test_under_pbt_a_trial_goes_on_from_anothers_state_at_its_mutated_rate(cluster, tmp_path):
    example = runpy.run_path(str(torchrun.REPOSITORY / "examples/tune_pbt.py"))
    results = example["main"]([str(tmp_path), "--epochs", "3"])
    # Not from `metrics_dataframe`: a trial that restarts loses the rows that Tune had not uploaded.
    slow, fast = sorted(results, key=lambda result: result.metrics["trial_id"])
    mutated = slow.config["lr"]
    assert slow.metrics["lr"] == mutated and mutated not in (1e-4, 1e-2)

    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = shardkeep.ElasticDataLoader(torch.randn(256, 8), global_batch_size=32, shuffle=True)
    for optimizer.param_groups[0]["lr"] in (fast.config["lr"], fast.config["lr"], mutated):
        for inputs in loader:
            (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    weights = shardkeep.load(slow.checkpoint, only="model")
    torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=0)


def test_lightnings_strategies_pass_prepare_trainer_and_resume_from_what_ray_keeps(
    cluster, tmp_path
):
    needs.module("lightning")

    def function():
        import lightning
        import ray.train.lightning as on_ray

        from shardkeep.launch.lightning import ShardkeepModelParallelStrategy, ShardkeepStrategy
        from tests.support.lightning_runs import ParallelModel, outcome

        def run(strategy, epochs, callback=None, resume=None):
            trainer = lightning.Trainer(
                accelerator="cpu",
                devices="auto",
                strategy=strategy,
                plugins=on_ray.RayLightningEnvironment(),
                max_epochs=epochs,
                callbacks=callback,
                logger=False,
                enable_progress_bar=False,
                enable_checkpointing=isinstance(callback, lightning.pytorch.callbacks.Checkpoint),
            )
            data = torch.randn(16, 256, generator=torch.Generator().manual_seed(1))
            loader = torch.utils.data.DataLoader(data, 4)
            on_ray.prepare_trainer(trainer).fit(ParallelModel(), loader, ckpt_path=resume)
            return outcome(trainer)

        def sharded():
            return ShardkeepModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)

        straight = run(on_ray.RayDDPStrategy(), 2)
        for name, ours in [("ddp", ShardkeepStrategy), ("fsdp2", sharded)]:
            run(ours(), 1, on_ray.RayTrainReportCallback())
            reported = ray.train.get_all_reported_checkpoints()[-1].checkpoint
            shared = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / name, "last")
            resumed = run(ours(), 2, shared, f"{reported.path}/checkpoint.ckpt")
            torch.testing.assert_close(resumed, straight, rtol=0, atol=0)

    result = fit(function, 2, tmp_path)
    for checkpoint, metrics in result.best_checkpoints:
        assert torch.load(f"{checkpoint.path}/checkpoint.ckpt")["global_step"] == metrics["step"]
    assert len(result.best_checkpoints) == 2 and not list(tmp_path.glob("run/.*.shares"))
    for name in ("ddp", "fsdp2"):
        assert shardkeep.verify(tmp_path / name / "last.ckpt").world_size == 2


def test_the_example_trains_and_exports(cluster, tmp_path, capsys):
    example = runpy.run_path(str(torchrun.REPOSITORY / "examples/train_ray.py"))
    example["main"]([str(tmp_path), "--steps", "50", "--export", str(tmp_path / "model.pt")])
    assert "step 50: loss" in capsys.readouterr().out
    assert [c.step for c in shardkeep.checkpoints(tmp_path / "demo")] == [40, 50]
    assert torch.load(tmp_path / "model.pt")["0.weight"].shape == (256, 32)


def test_on_gcs_a_restarted_worker_resumes_and_ray_prunes(cluster, request):
    bucket = clouds.Bucket.new("gs", request)

    def function():
        state = {"weights": torch.zeros(1000)}
        with RayCheckpointer(timeout=120) as checkpointer:
            resumed = checkpointer.resume(state)
            for step in (3, 4) if resumed else (1, 2):
                state["weights"] += torch.arange(1000.0) * step
                checkpointer.save(step, state).result()
        if not resumed:
            raise RuntimeError("The first attempt fails, as if its node were lost.")

    url = f"gs://anonymous@{bucket.name}/runs?scheme=http&endpoint_override=127.0.0.1:{bucket.port}"
    result = fit(function, 1, url, failures=1, num_to_keep=2)
    assert result.checkpoint.filesystem.type_name == "gcs"
    assert reports(result) == [{"step": 3}, {"step": 4}]
    found = shardkeep.checkpoints(f"{bucket.url}/runs/run", **bucket.options)
    assert [checkpoint.step for checkpoint in found] == [3, 4]
    assert torch.equal(shardkeep.load(result.checkpoint)["weights"], torch.arange(1000.0) * 10)


def test_outside_a_training_function_it_says_what_to_use():
    with pytest.raises(shardkeep.UsageError, match="inside the training function"):
        RayCheckpointer()
