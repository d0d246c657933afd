"""Saves and restores the position of a Ray Data shard: its epoch, and the IDs of the rows given.

Ray Data can skip rows by their IDs when it reads a dataset. But its own record of them lies beside
the checkpoints, is deleted after each epoch and overwritten after a rollback, and can be restored
only before the shard exists. So a `Position` takes that record's place, and keeps the IDs in the
state. A restore hands them to Ray's reader as files, in a folder of their own.
"""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import ray
from ray.data._internal.logical import operators
from ray.data.block import BlockAccessor
from ray.data.datasource.path_util import _filesystem_root_from_uri

from shardkeep.errors import CheckpointError, UsageError
from shardkeep.state.problems import Refusal

_ROWS_IN_A_FILE = 1 << 16
"""A save encodes only the IDs that are not yet in a full file."""
_SAMPLED_IDS = 1024
_KEEP_ROWS_APART: Any = (
    operators.AbstractMap
    | operators.Download
    | operators.RandomizeBlocks
    | operators.StreamingSplit
    | operators.Union
)


class Position:
    """Ray calls `start_epoch`, `record_yielded_batch` and `end_epoch` as a loop goes on."""

    def __init__(self, shard: Any) -> None:
        stock = shard._checkpointer
        # Ray reads these two from the recorder.
        self._id_column, self._checkpoint_config = stock._id_column, stock._checkpoint_config
        self._rank = stock.world_rank
        self._splitter = shard._coord_actor
        """The actor that runs the dataset for all the workers."""
        self._obstacle = self._call_splitter(_obstacle_in)
        self._epoch: int = stock._epoch_idx
        self._missed_the_start = stock._epoch_running or stock.state_dict()["checkpoint_idx"] >= 0
        self.was_saved = False
        self._is_running = False
        self._full_files: list[bytes] = []
        self._recent: list[pa.Array] = []
        self._recent_rows = 0
        self._restored_ids: set[str] = set()
        """A sample of those that Ray must skip in this epoch, to notice if it does not."""
        self._restores = 0
        self._handed_over: str | None = None
        """On rank 0: the folder with the files of a restore, until Ray has read them."""

    def start_epoch(self) -> None:
        if self._is_running:  # As in Ray, a loop after a `break` is the next epoch.
            self.end_epoch()
        self._is_running = True

    def record_yielded_batch(self, batch: Any) -> None:
        self._note_progress()
        ids = BlockAccessor.for_block(batch.metadata.row_ids).to_arrow()
        if self._restored_ids and not self._restored_ids.isdisjoint(self._texts(ids)):
            raise CheckpointError(
                "Ray Data has given a row again that it gave before the checkpoint. Check that the "
                f"column {self._id_column!r} is unique, and that no transform changes it. To begin "
                "the data anew, pass the shard's path in `skip=`."
            )
        # A copy, because a view would keep its whole block in the object store.
        self._recent.append(pa.concat_arrays(ids[self._id_column].chunks))
        self._recent_rows += ids.num_rows
        if self._recent_rows >= _ROWS_IN_A_FILE:
            self._full_files, self._recent, self._recent_rows = self._files(), [], 0

    def end_epoch(self) -> None:
        self._note_progress()
        self._move_to(self._epoch + 1, [])

    def template(self) -> dict[str, Any]:
        if self._obstacle:
            raise Refusal(
                f"a shard of a Ray dataset with the operator {self._obstacle}",
                "Ray Data cannot skip the rows of such a dataset that were already given. Store "
                "it, as with `write_parquet`, and read it from there. To shuffle, use "
                '`shuffle="files"` and `local_shuffle_buffer_size`.',
            )
        return {"id_column": self._id_column, "epoch": self._epoch, "rows": []}

    def state_dict(self) -> dict[str, Any]:
        if self._missed_the_start:
            raise Refusal(
                "a Ray Data shard in an epoch that began before Shardkeep was given it",
                "Pass the state to `resume` before the loop, on a new root too, and pass no "
                "`state_dict` to `get_dataset_shard`.",
            )
        self.was_saved = True
        return self.template() | {"rows": self._files()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Ray starts an epoch only once every worker has asked, so all the files are there then."""
        ray.get(self._splitter.shutdown_executor.remote())
        self._move_to(state["epoch"], list(state["rows"]))
        if self._full_files:
            first = pq.read_table(pa.BufferReader(self._full_files[0]))
            self._restored_ids = set(self._texts(first[:_SAMPLED_IDS]))
        self._remove_handed_over()
        self._restores += 1
        name = f"restore-{self._splitter._actor_id.hex()}-{self._restores}"
        folder, epoch = posixpath.join(self._checkpoint_config.checkpoint_path, name), self._epoch

        def skip_rows_in_folder(splitter: Any) -> None:
            context = splitter._base_dataset.context
            context._execution_idx = epoch  # It reseeds the dataset's shuffles.
            config = context.checkpoint_config
            config.checkpoint_path, config.checkpoint_path_partition_filter = folder, None
            config._should_restore = True

        filesystem, path = self._storage()
        filesystem.create_dir(path := posixpath.join(path, name))
        for number, file in enumerate(self._full_files):
            with filesystem.open_output_stream(f"{path}/{self._rank}-{number}.parquet") as stream:
                stream.write(file)
        if self._rank == 0:
            self._call_splitter(skip_rows_in_folder)
            self._handed_over = path

    def _move_to(self, epoch: int, files: list[bytes]) -> None:
        self._epoch, self._full_files, self._recent, self._recent_rows = epoch, files, [], 0
        self._is_running = self._missed_the_start = False
        self._restored_ids = set()

    def _texts(self, table: pa.Table) -> list[str]:
        """Its IDs in a form that can be hashed. Generated ones are dicts."""
        return list(map(str, table[self._id_column].to_pylist()))

    def _files(self) -> list[bytes]:
        """The IDs that this rank was given in this epoch, as Parquet files."""
        if not self._recent_rows:
            return list(self._full_files)
        self._recent, sink = [pa.concat_arrays(self._recent)], pa.BufferOutputStream()
        pq.write_table(pa.table({self._id_column: self._recent[0]}), sink, compression="zstd")
        return [*self._full_files, sink.getvalue().to_pybytes()]

    def _note_progress(self) -> None:
        """A batch, or the epoch's end, shows that Ray has read the files of a restore."""
        if not self._is_running:
            raise UsageError(
                "The Ray Data shard was restored inside a loop over it, whose rows do not follow "
                "the restored position. Leave that loop, and begin another."
            )

        def stop_skipping(splitter: Any) -> None:  # Ray would go on skipping after a `break`.
            splitter._base_dataset.context.checkpoint_config._should_restore = False

        if self._handed_over:
            self._call_splitter(stop_skipping)
            self._remove_handed_over()

    def _remove_handed_over(self) -> None:
        if self._handed_over:
            with contextlib.suppress(OSError):  # Nothing reads it again.
                self._storage()[0].delete_dir(self._handed_over)
        self._handed_over = None

    def _storage(self) -> tuple[Any, str]:
        """The file system and the path that Ray has been given for this dataset's records."""
        config = self._checkpoint_config
        if config.override_filesystem:
            return config.override_filesystem, _filesystem_root_from_uri(config.checkpoint_path)
        return pyarrow.fs.FileSystem.from_uri(config.checkpoint_path)

    def _call_splitter(self, function: Callable[[Any], Any]) -> Any:
        return ray.get(self._splitter.__ray_call__.remote(function))


def _obstacle_in(splitter: Any) -> str | None:
    """The operator of a dataset that would make Ray give the wrong rows after a restore, silently.

    Ray skips rows where it reads them. So they must come from a reader, and no later operator may
    depend on which other rows there are, or make several rows with one ID.
    """
    dataset, safe = splitter._base_dataset, _KEEP_ROWS_APART
    # Ray loses its filter for generated IDs when it fuses the reader with a shuffle.
    if not dataset.context.checkpoint_config.has_generated_id_column:
        safe |= operators.RandomShuffle | operators.Repartition | operators.Sort
    waiting = [dataset._logical_plan.dag]
    while waiting:
        operator = waiting.pop()
        if isinstance(operator, operators.Read | operators.ReadFiles):
            continue
        if not isinstance(operator, safe) or isinstance(operator, operators.FlatMap):
            return type(operator).__name__
        waiting += operator.input_dependencies
    return None
