"""A Checkpointer that writes into a Ray Train run's directory, and reports its commits to Ray."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from shardkeep import adapters
from shardkeep.checkpointer import Checkpointer
from shardkeep.errors import UsageError
from shardkeep.schema import Checkpoint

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

    Raises:
        UsageError: This is not a worker of a TorchTrainer.
    """

    def __init__(
        self,
        *,
        staging_bytes: int | None = None,
        timeout: float = adapters.DEFAULT_TIMEOUT,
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
        self._timeout = timeout
        self._caught_up = False
        super().__init__(
            self._run_path,
            filesystem=self._filesystem,
            staging_bytes=staging_bytes,
            timeout=timeout,
            reuse_unchanged=reuse_unchanged,
        )
        if adapters.world_size(self) != context.get_world_size():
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
        """`Checkpointer.save`, reported to Ray once it commits. A failure fails the workers."""
        self._catch_up(None)
        future = super().save(step, state, metrics=metrics, metadata=metadata)
        numbers = {k: v.item() if hasattr(v, "item") else v for k, v in (metrics or {}).items()}
        ray.train.report(
            {"step": int(step), **numbers},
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
        step: int | None = None,
        strict: bool = True,
        rename: Any = None,
    ) -> Checkpoint | None:
        """`Checkpointer.resume`. It also reports the commits that Ray has not heard of."""
        resumed = super().resume(state, step=step, strict=strict, rename=rename)
        # Commits after the resumed one are damaged or unwanted. They are not reported, because
        # Ray might then delete the resumed one to keep them.
        self._catch_up(resumed)
        return resumed

    def _in_run(self, name: str) -> Any:
        return ray.train.Checkpoint(posixpath.join(self._run_path, name), self._filesystem)

    def _catch_up(self, last: Checkpoint | None) -> None:
        if self._caught_up:
            return
        missed = adapters.decide(self, "report", lambda found: self._unreported(found, last))
        self._caught_up = True
        for name, metrics in missed:
            ray.train.report(
                metrics,
                checkpoint=self._in_run(name),
                checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
                delete_local_checkpoint_after_upload=False,
            )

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
