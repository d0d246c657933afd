"""A local Ray instance, and runs of a real TorchTrainer on it."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from harness import needs, torchrun

ray = needs.module("ray")
needs.module("ray.train.torch")
needs.module("pytest_rerunfailures")

RERUN = pytest.mark.flaky(reruns=1, only_rerun="The actor never ran")
"""Ray does not restart an actor of its own whose process dies while it is being started."""

_HOME = tempfile.TemporaryDirectory()
"""One for the process, because a second `ray.init` looks there for the first one's token."""


@contextlib.contextmanager
def local_cluster(cpus):
    home = _HOME.name
    with pytest.MonkeyPatch.context() as patch:
        # Without this file, Ray asks the clouds' metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        patch.setenv("HOME", home)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONPATH", torchrun.environment()["PYTHONPATH"])
        patch.setenv("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.2")
        patch.setenv("RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S", "300")
        try:
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=0,
                include_dashboard=False,
                object_store_memory=100 << 20,
                _temp_dir=home,
            )
            yield
        finally:
            ray.shutdown()


def fit(function, workers, path, filesystem=None, *, failures=0, data=None, **keep):
    """`data` has the trainer's arguments for Ray Data."""
    return ray.train.torch.TorchTrainer(
        function,
        scaling_config=ray.train.ScalingConfig(num_workers=workers),
        run_config=ray.train.RunConfig(
            name="run",
            storage_path=str(path),
            storage_filesystem=filesystem,
            checkpoint_config=ray.train.CheckpointConfig(**keep),
            failure_config=ray.train.FailureConfig(max_failures=failures),
        ),
        **(data or {}),
    ).fit()


def reports(result):
    return [metrics for _, metrics in result.best_checkpoints]
