"""A Checkpointer that writes into a Ray Train run's directory, and reports its commits to Ray."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from shardkeep.checkpointer import Checkpointer
from shardkeep.common import versions
from shardkeep.common.schema import DIVERGED, Checkpoint
from shardkeep.errors import StorageError, UsageError, some, warn
from shardkeep.launch import _core
from shardkeep.launch._core.foreign_retention import REPORTS, CommitLog, GuardedDeletion, Report

versions.require("ray", "ray")

import ray.train  # noqa: E402
from ray.train.v2._internal.execution.checkpoint import checkpoint_manager  # noqa: E402
from ray.train.v2._internal.execution.context import get_train_context  # noqa: E402


class RayCheckpointer(Checkpointer):
    """For use inside a training function. The root and the file system are the run's.

    Each healthy commit in the root is reported where it lies, with its metrics and its `step`. Ray
    prunes those by its `CheckpointConfig`, so there are no `keep_` options.

    Args:
        staging_bytes, timeout, reuse_unchanged, check_finite, share_reads, overlap: As for
            `Checkpointer`.
        max_failures, local: As for `Checkpointer`. With either, a commit is reported only by the
            first `save`, `resume`, `wait` or `close` after it. Fast commits are not reported.

    Raises:
        UsageError: This is not a worker of a TorchTrainer.
    """

    def __init__(
        self,
        *,
        staging_bytes: int | None = None,
        timeout: float = _core.DEFAULT_TIMEOUT,
        reuse_unchanged: bool = False,
        max_failures: int = 0,
        local: str | os.PathLike[str] | None = None,
        check_finite: bool = True,
        share_reads: bool = True,
        overlap: bool = False,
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
        self._timeout = timeout
        self._caught_up = False
        self._has_warned_of_data = False
        self._late_reports: _core.Channel | None = None
        """Tells the ranks what has committed, if `save` cannot know that its own save will."""
        super().__init__(
            self._run_path,
            filesystem=self._filesystem,
            staging_bytes=staging_bytes,
            timeout=timeout,
            max_failures=max_failures,
            reuse_unchanged=reuse_unchanged,
            local=local,
            check_finite=check_finite,
            share_reads=share_reads,
            overlap=overlap,
        )
        if _core.world_size(self) != context.get_world_size():
            self.close()
            raise UsageError(
                f"The run has {context.get_world_size()} workers but no torch process group that "
                "spans them. Use a TorchTrainer."
            )
        worker = get_train_context()
        # Each call of `fit` has a controller of its own, which outlives the workers.
        _core.name_launch(self, f"ray {worker.controller_actor._actor_id.hex()}")
        config = worker.train_run_context.run_config.checkpoint_config
        prunes, is_late = bool(config and config.num_to_keep), max_failures or local is not None
        self._commits = CommitLog(self, prunes=prunes, keeps_new=bool(is_late))
        if prunes and context.get_world_rank() == 0:
            ray.get(worker.controller_actor.__ray_call__.remote(_guard_pruning), timeout=timeout)
        if is_late:
            self._late_reports = _core.side_channel(self)

    def save(
        self,
        step: int,
        state: Mapping[Any, Any],
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: dict[str, Any] | None = None,
        durable: bool = True,
    ) -> Future[Checkpoint]:
        """`Checkpointer.save`, reported to Ray once it has committed, and only then."""
        self._catch_up(None)
        future = super().save(step, state, metrics=metrics, metadata=metadata, durable=durable)
        self._warn_of_untracked_data()
        if self._late_reports:
            self._report_new_commits()
            return future
        numbers = {k: v.item() if hasattr(v, "item") else v for k, v in (metrics or {}).items()}
        ray.train.report(
            {"step": int(step), **numbers},
            # A placeholder. Ray passes it to the upload function, and records what that returns.
            checkpoint=self._in_run("uncommitted"),
            checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC,
            checkpoint_upload_fn=lambda *_: self._for_ray(future.result()),
            delete_local_checkpoint_after_upload=False,
        )
        return future

    def resume(self, state: Mapping[Any, Any], **options: Any) -> Checkpoint | None:
        """`Checkpointer.resume`. It also reports the commits that Ray has not heard of."""
        resumed = super().resume(state, **options)
        # Commits after the resumed one are damaged or unwanted. They are not reported, because
        # Ray might then delete the resumed one to keep them.
        self._catch_up(resumed)
        self._report_new_commits()
        return resumed

    def wait(self) -> None:
        """`Checkpointer.wait`."""
        super().wait()
        self._report_new_commits()

    def close(self) -> None:
        """`Checkpointer.close`."""
        # A report is a barrier that other ranks may never reach. The next run makes it.
        may_report = self._exception() is None and not _core.is_broken(self)
        try:
            try:
                super().close()
            except StorageError:  # The last save may have been skipped for one that then committed.
                if may_report:
                    self._report_new_commits()
                raise
            if may_report:
                self._report_new_commits()
        finally:
            if self._late_reports:
                self._late_reports.close()
                self._late_reports = None

    def _catch_up(self, last: Checkpoint | None) -> None:
        if not self._caught_up:
            name = posixpath.basename(last.path) if last else None
            missed = self._commits.missed(self._known_to_ray, name)
            self._caught_up = True
            self._report(missed)

    def _known_to_ray(self) -> set[str]:
        reported = ray.train.get_all_reported_checkpoints(
            ray.train.CheckpointConsistencyMode.COMMITTED, timeout_s=self._timeout / 2
        )
        return {posixpath.basename(report.checkpoint.path) for report in reported}

    def _report_new_commits(self) -> None:
        if self._late_reports:
            with self._late_reports.round(REPORTS) as asking:
                if asking.gather(None):
                    asking.broadcast(self._commits.take_new())
            self._report(asking.answer)

    def _report(self, reports: Iterable[Report]) -> None:
        for report in reports:
            ray.train.report(
                report.metrics,
                checkpoint=None if report.is_diverged else self._in_run(report.name),
                checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
                delete_local_checkpoint_after_upload=False,
            )

    def _for_ray(self, saved: Checkpoint) -> Any:
        kind = _NoCheckpoint if DIVERGED in saved.marks else ray.train.Checkpoint
        return self._in_run(posixpath.basename(saved.path), kind)

    def _in_run(self, name: str, kind: Any = ray.train.Checkpoint) -> Any:
        return kind(posixpath.join(self._run_path, name), self._filesystem)

    def _warn_of_untracked_data(self) -> None:
        if not self._has_warned_of_data and (names := _untracked_shards()):
            self._has_warned_of_data = True
            warn(
                f"The shard of the dataset {some(names)} is in the middle of an epoch, and is not "
                "in the state. After a resume its rows will start again. Put it in the state.",
                speaks=ray.train.get_context().get_world_rank() == 0,
            )


class _NoCheckpoint(ray.train.Checkpoint):
    """Makes a background report one of metrics alone. Its upload function may not return None."""

    def __bool__(self) -> bool:
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _untracked_shards() -> list[str]:
    """The names of this worker's Ray Data shards that are mid-epoch and in no state."""
    shards = getattr(get_train_context().dataset_shard_provider, "_cached_dataset_shards", {})
    return [
        name
        for name, shard in shards.items()
        if getattr(shard, "_active_epoch", None) is not None
        and not getattr(getattr(shard, "_checkpointer", None), "was_saved", False)
    ]


def _guard_pruning(controller: object) -> None:
    """Runs in the run's controller process. Ray has no hook that could veto a deletion."""
    if not isinstance(checkpoint_manager.delete_fs_path, GuardedDeletion):
        checkpoint_manager.delete_fs_path = GuardedDeletion(checkpoint_manager.delete_fs_path)
