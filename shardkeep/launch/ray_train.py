"""A Checkpointer that writes into a Ray Train run's directory, and reports its commits to Ray."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from shardkeep.checkpointer import Checkpointer
from shardkeep.common.schema import Checkpoint, Step
from shardkeep.errors import StorageError, UsageError
from shardkeep.launch import _core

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

    Args:
        staging_bytes, timeout, reuse_unchanged: As for `Checkpointer`.
        max_failures: As for `Checkpointer`. Ray cannot take a report back, so a commit is then
            reported only by the next `save`, `resume`, `wait` or `close`.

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
        self._reports_late = bool(max_failures)
        self._pending: tuple[Future[Checkpoint], dict[str, Any]] | None = None
        super().__init__(
            self._run_path,
            filesystem=self._filesystem,
            staging_bytes=staging_bytes,
            timeout=timeout,
            max_failures=max_failures,
            reuse_unchanged=reuse_unchanged,
        )
        if _core.world_size(self) != context.get_world_size():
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
        durable: bool = True,
    ) -> Future[Checkpoint]:
        """`Checkpointer.save`, reported to Ray once it has committed, and only then."""
        self._catch_up(None)
        future = super().save(step, state, metrics=metrics, metadata=metadata, durable=durable)
        numbers = {k: v.item() if hasattr(v, "item") else v for k, v in (metrics or {}).items()}
        numbers = {"step": int(step), **numbers}
        if self._reports_late:
            # After a skip, only some ranks may know yet how the save in flight has ended.
            if _core.is_in_flight(self, future):
                self._report_pending()
                self._pending = future, numbers
            return future
        ray.train.report(
            numbers,
            # A placeholder. Ray passes it to the upload function, and records what that returns.
            checkpoint=self._in_run("uncommitted"),
            checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC,
            checkpoint_upload_fn=lambda *_: self._in_run(posixpath.basename(future.result().path)),
            delete_local_checkpoint_after_upload=False,
        )
        return future

    def resume(
        self,
        state: Mapping[Any, Any],
        *,
        step: Step = None,
        strict: bool = True,
        rename: Any = None,
        skip: Any = None,
        grow: Any = None,
    ) -> Checkpoint | None:
        """`Checkpointer.resume`. It also reports the commits that Ray has not heard of."""
        resumed = super().resume(
            state, step=step, strict=strict, rename=rename, skip=skip, grow=grow
        )
        # Commits after the resumed one are damaged or unwanted. They are not reported, because
        # Ray might then delete the resumed one to keep them.
        self._catch_up(resumed)
        self._report_pending()
        return resumed

    def wait(self) -> None:
        """`Checkpointer.wait`."""
        super().wait()
        self._report_pending()

    def close(self) -> None:
        """`Checkpointer.close`."""
        if self._exception() is not None:
            # A report is a barrier that other ranks may never reach. The next run makes it.
            self._pending = None
        try:
            super().close()
        except StorageError:  # The last save may have been skipped for one that then committed.
            self._report_pending()
            raise
        self._report_pending()

    def _report_pending(self) -> None:
        """Report the last save if it has committed. It has ended, on every rank alike."""
        pending, self._pending = self._pending, None
        if pending and not pending[0].exception():
            self._report(posixpath.basename(pending[0].result().path), pending[1])

    def _report(self, name: str, metrics: dict[str, Any]) -> None:
        ray.train.report(
            metrics,
            checkpoint=self._in_run(name),
            checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
            delete_local_checkpoint_after_upload=False,
        )

    def _in_run(self, name: str) -> Any:
        return ray.train.Checkpoint(posixpath.join(self._run_path, name), self._filesystem)

    def _catch_up(self, last: Checkpoint | None) -> None:
        if self._caught_up:
            return
        missed = _core.decide(self, "report", lambda found: self._unreported(found, last))
        self._caught_up = True
        for name, metrics in missed:
            self._report(name, metrics)

    def _unreported(
        self, found: list[Checkpoint], last: Checkpoint | None
    ) -> list[tuple[str, dict[str, Any]]]:
        """The name and metrics of each commit after the latest that Ray knows, up to `last`."""
        reported = ray.train.get_all_reported_checkpoints(
            ray.train.CheckpointConsistencyMode.COMMITTED, timeout_s=self._timeout / 2
        )
        known = {posixpath.basename(report.checkpoint.path) for report in reported}
        missed: list[tuple[str, dict[str, Any]]] = []
        for checkpoint in reversed(found):
            name = posixpath.basename(checkpoint.path)
            if name in known:
                break
            if last and checkpoint.path == last.path:
                last = None
            if not last:
                missed.insert(0, (name, {"step": checkpoint.step, **checkpoint.metrics}))
        return missed
