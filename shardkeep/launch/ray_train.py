"""A Checkpointer that writes into a Ray Train run's directory, and reports its commits to Ray."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from shardkeep.checkpointer import Checkpointer
from shardkeep.errors import UsageError
from shardkeep.schema import Checkpoint
from shardkeep.shard_io import catalog
from shardkeep.threads import DEFAULT_TIMEOUT

try:
    import ray.train
except ImportError as error:
    raise ImportError(
        "shardkeep.launch.ray_train needs Ray Train: pip install 'shardkeep[ray]'"
    ) from error


class RayCheckpointer(Checkpointer):
    """For use inside a training function. The root and the file system are the run's.

    Each commit is reported where it lies, with its metrics and its `step`. Ray alone deletes
    checkpoints, by its `CheckpointConfig`, so there are no `keep_` options.
    """

    def __init__(
        self,
        *,
        staging_bytes: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        reuse_unchanged: bool = False,
    ) -> None:
        try:
            context = ray.train.get_context()
            storage = context.get_storage()
        except RuntimeError as error:
            raise UsageError(
                "RayCheckpointer works only inside the training function of a Ray Train run. "
                "Elsewhere use shardkeep.Checkpointer, or shardkeep.load to read."
            ) from error
        self._run_path: str = storage.experiment_fs_path
        self._filesystem = storage.storage_filesystem
        self._caught_up = False
        super().__init__(
            self._run_path,
            filesystem=self._filesystem,
            staging_bytes=staging_bytes,
            timeout=timeout,
            reuse_unchanged=reuse_unchanged,
        )
        if self._channel.size != context.get_world_size():
            self.close()
            raise UsageError(
                f"The run has {context.get_world_size()} workers but no torch process group that "
                "spans them. Use a TorchTrainer."
            )

    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Future[Checkpoint]:
        """Save in the background, and report once it has committed. A failure fails the workers."""
        self._catch_up(None)
        future = super().save(step, state, metrics=metrics, metadata=metadata)
        numbers = {k: v.item() if hasattr(v, "item") else v for k, v in (metrics or {}).items()}
        ray.train.report(
            {"step": int(step), **numbers},
            checkpoint=self._in_run("uncommitted"),  # Only handed to the function below.
            checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC,
            checkpoint_upload_fn=lambda *_: self._in_run(posixpath.basename(future.result().path)),
            delete_local_checkpoint_after_upload=False,
        )
        return future

    def resume(
        self, state: Mapping[Any, Any], *, step: int | None = None, strict: bool = True
    ) -> Checkpoint | None:
        """Resume from storage, which may be ahead of Ray, then report what Ray has not seen."""
        resumed = super().resume(state, step=step, strict=strict)
        # A later commit is damaged or unwanted, and must not make Ray prune this one.
        self._catch_up(resumed)
        return resumed

    def _in_run(self, name: str) -> Any:
        return ray.train.Checkpoint(posixpath.join(self._run_path, name), self._filesystem)

    def _catch_up(self, last: Checkpoint | None) -> None:
        if self._caught_up:
            return
        with self._exclusive():
            missed = self._channel.agree("report", decide=lambda _: self._unreported(last))
        self._caught_up = True
        for name, metrics in missed:
            ray.train.report(
                metrics,
                checkpoint=self._in_run(name),
                checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
                delete_local_checkpoint_after_upload=False,
            )

    def _unreported(self, last: Checkpoint | None) -> list[tuple[str, dict[str, Any]]]:
        """Reports are made in order and Ray keeps the latest, so these are the commits after it."""
        reported = ray.train.get_all_reported_checkpoints(
            ray.train.CheckpointConsistencyMode.COMMITTED, timeout_s=self._root.watch.timeout / 2
        )
        known = {posixpath.basename(report.checkpoint.path) for report in reported}
        missed: list[tuple[str, dict[str, Any]]] = []
        for listed in reversed(catalog.scan(self._root)):
            if listed.place.name in known:
                break
            if last and listed.place.url == last.path:
                last = None
            if listed.commit and not last:
                metrics = {"step": listed.commit.step, **listed.commit.metrics}
                missed.insert(0, (listed.place.name, metrics))
        return missed
