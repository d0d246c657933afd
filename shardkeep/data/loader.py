"""A `DataLoader` that gives each rank its share of global batches, and counts those consumed."""

from __future__ import annotations

import dataclasses
import os
import random
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset

from shardkeep.common.arguments import checked_count, checked_flag
from shardkeep.data.empty_batch import empty_batch
from shardkeep.data.order import Order, derive_seed
from shardkeep.errors import StateMismatchError, UsageError
from shardkeep.state import handlers

_REFUSED_OPTIONS = {
    "batch_size": "Pass `global_batch_size`, which counts the samples of all ranks together.",
    "sampler": "It orders the samples itself: use `shuffle` and `seed`.",
    "batch_sampler": "It makes the batches itself: use `global_batch_size`, `shuffle` and `seed`.",
    "generator": "Pass `seed`, which also seeds the workers.",
}
_SHUFFLED_AT_ONCE = 4096
_SETTINGS = tuple(field.name for field in dataclasses.fields(Order))


class ElasticDataLoader(DataLoader[Any]):
    """A `DataLoader` that goes into a state unwrapped, and continues at any world size.

    Each sample is given once in an epoch. A global batch holds the same samples whatever the number
    of ranks and of workers. A loop over the loader goes on from the last batch that it gave, to the
    end of that epoch. All ranks get the same number of batches: a rank that an epoch's last, short
    batch does not reach gets a batch of no samples.

    Args:
        dataset: A map-style dataset with a length. It is the same on every rank.
        global_batch_size: The samples in one batch of all ranks together.
        shuffle: Whether each epoch has a random order of its own.
        seed: Decides that order, and seeds the workers. It is the same on every rank.
        process_group: The data-parallel group that this rank is in; by default, all ranks.
        **loader_options: As for `DataLoader`, such as `num_workers`, `collate_fn` and `drop_last`.

    Attributes:
        sample_weight: The group's size over the number of samples in the last global batch given.
            Multiply the sum of this rank's losses by it. Averaging the ranks' gradients, as DDP and
            FSDP do, then gives the gradient of the global batch's mean loss.

    Raises:
        UsageError: The dataset is iterable or too short, or an option would change the order.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        *,
        global_batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        process_group: dist.ProcessGroup | None = None,
        **loader_options: Any,
    ) -> None:
        _check_options(loader_options)
        self._order = Order(
            dataset_length=_length_of(dataset),
            global_batch_size=checked_count("global_batch_size", global_batch_size),
            shuffle=checked_flag("shuffle", shuffle),
            seed=checked_count("seed", seed),
            drop_last=checked_flag("drop_last", loader_options.pop("drop_last", False)),
        )
        self._rank, self._world_size = _rank_and_size(process_group)
        if global_batch_size < self._world_size:
            raise UsageError(
                f"A `global_batch_size` of {global_batch_size} leaves some of the "
                f"{self._world_size} ranks without a sample in every batch. Raise it."
            )
        if not self._order.batch_at(0):
            raise UsageError(
                f"The dataset's {self._order.dataset_length} samples make no batch of "
                f"{global_batch_size}. Use more data, or leave out `drop_last`."
            )
        self.sample_weight = self._world_size / self._order.global_batch_size
        self._epoch = self._offset = 0
        self._iterator_id: object | None = None
        """Identifies the iterator whose prefetched batches follow the position, if there is one."""
        self._shares = _Shares(self._order, self._rank, self._world_size)
        # torch draws a seed for each iterator, by default from the global generator. A resumed run
        # makes one iterator more than an unbroken one, so its dropout would differ.
        self._generator = torch.Generator()
        super().__init__(
            dataset, batch_sampler=self._shares, generator=self._generator, **loader_options
        )

    @property
    def epoch(self) -> int:
        """The epoch under way, from 0. It advances when a loop asks for a batch past its last."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Skip to the beginning of a later epoch. For the one under way, this does nothing."""
        if checked_count("epoch", epoch) < self._epoch:
            raise UsageError(
                f"The loader is in epoch {self._epoch}, so epoch {epoch} would give samples a "
                "second time. Loop over `range(loader.epoch, epochs)`."
            )
        if epoch > self._epoch:
            self._move_to(int(epoch), 0)

    def __len__(self) -> int:
        """The number of batches in a whole epoch, on any rank."""
        whole, rest = divmod(self._order.dataset_length, self._order.global_batch_size)
        return whole + bool(rest and not self._order.drop_last)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if (length := _length_of(self.dataset)) != self._order.dataset_length:
            raise UsageError(
                f"The dataset had {self._order.dataset_length} samples when the loader was made, "
                f"and has {length}. Make a new loader for it."
            )
        # After a restore there is no iterator, so the epoch's empty loop still runs.
        if self._iterator_id is not None and not self._order.batch_at(self._offset):
            self._move_to(self._epoch + 1, 0)  # A loop was left after the epoch's last batch.
        return _Batches(self)

    def state_dict(self) -> dict[str, Any]:
        """The position, and the settings that give it its meaning. It is equal on all ranks."""
        return {"epoch": self._epoch, "offset": self._offset, **dataclasses.asdict(self._order)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises `StateMismatchError`, and changes nothing, if the settings differ."""
        own = self.state_dict()
        if not isinstance(state, Mapping) or state.keys() != own.keys():
            raise StateMismatchError("This is not the state of an ElasticDataLoader.")
        for name in _SETTINGS:
            if state[name] != own[name]:
                raise StateMismatchError(
                    f"The loader's {name} was {state[name]!r} and is {own[name]!r}, so its batches "
                    "would differ. Make it as it was."
                )
        self._move_to(
            checked_count("epoch", state["epoch"]), checked_count("offset", state["offset"])
        )

    def _move_to(self, epoch: int, offset: int) -> None:
        self._epoch, self._offset, self._iterator_id = epoch, offset, None

    def _start_reading(self, iterator_id: object) -> Iterator[Any]:
        """torch's iterator from the position on. With persistent workers there is only one."""
        self._shares.start = self._epoch, self._offset
        self._generator.manual_seed(self._shares.seed_at(self._epoch, self._offset))
        try:
            batches = super().__iter__()
        finally:
            self._shares.start = None
        self._iterator_id = iterator_id
        return batches


class _Batches:
    """One loop over a loader. It always gives the batch at the loader's position.

    The epoch ends with the loop and not with its last batch. So a run that was saved on that batch
    resumes with an empty loop, and then runs its end-of-epoch code as the unbroken run did.
    """

    def __init__(self, loader: ElasticDataLoader) -> None:
        self._loader, self._id = loader, object()
        self._prefetched: Iterator[Any] | None = loader._start_reading(self._id)

    def __iter__(self) -> _Batches:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        if self._prefetched is None:
            raise StopIteration
        if not (offsets := loader._order.batch_at(loader._offset)):
            loader._move_to(loader._epoch + 1, 0)
            self._prefetched = None
            raise StopIteration
        if loader._iterator_id is not self._id:  # After a restore, another loop or an error.
            self._prefetched = loader._start_reading(self._id)
        # After an error, torch's iterator would go on past the failed batch.
        loader._iterator_id = None
        batch = next(self._prefetched)
        if loader._rank >= len(offsets):
            batch = empty_batch(batch, next(self._prefetched), loader.collate_fn)
        loader._iterator_id, loader._offset = self._id, offsets.stop
        loader.sample_weight = loader._world_size / len(offsets)
        return batch


@dataclasses.dataclass
class _Shares:
    """The batch sampler: this rank's indices of each global batch, from `start` on."""

    order: Order
    rank: int
    world_size: int
    start: tuple[int, int] | None = None
    """An epoch and an offset, while the loader is making an iterator."""

    def seed_at(self, epoch: int, offset: int) -> int:
        return derive_seed("workers", self.order.seed, epoch, offset + self.rank)

    def __iter__(self) -> Iterator[list[int]]:
        if self.start is None:
            raise UsageError(
                "Another loader has taken an ElasticDataLoader's batch sampler, as Accelerate's "
                "`prepare` does, and would lose its position. Loop over the loader itself."
            )
        return self._from(*self.start)

    def _from(self, epoch: int, offset: int) -> Iterator[list[int]]:
        size = self.order.global_batch_size
        # Shuffling costs as much for one index as for a thousand, so many batches are done at once.
        stride = size * -(-_SHUFFLED_AT_ONCE * self.world_size // size)
        for first in range(offset, self.order.dataset_length, stride):
            batches = [*filter(None, map(self.order.batch_at, range(first, first + stride, size)))]
            shares = [it[self.rank :: self.world_size] or it[:1] for it in batches]
            for batch, indices in zip(batches, self.order.indices(epoch, shares), strict=True):
                seed = self.seed_at(epoch, batch.start)
                yield _Indices(indices, seed)
                if self.rank >= len(batch):  # `empty_batch` needs one sample, and then two.
                    yield _Indices(indices * 2, seed)


class _Indices(list[int]):
    """A batch's indices, which seed the worker that unpickles them to fetch that batch.

    torch seeds a worker once, so a batch's random transforms would depend on the batches that the
    worker has made since it started, and would differ after a resume.
    """

    def __init__(self, indices: list[int], seed: int) -> None:
        super().__init__(indices)
        self._seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self._seed)


def _seed_worker(indices: list[int], seed: int) -> list[int]:
    if torch.utils.data.get_worker_info() is not None:
        torch.default_generator.manual_seed(seed)
        random.seed(derive_seed("python", seed))
        np.random.seed(divmod(derive_seed("numpy", seed), 1 << 32))
    return indices


def _check_options(options: Mapping[str, Any]) -> None:
    for name, remedy in _REFUSED_OPTIONS.items():
        if name in options:
            raise UsageError(f"ElasticDataLoader takes no `{name}`. {remedy}")
    if not options.get("in_order", True):
        raise UsageError(
            "With `in_order=False`, a count of batches would not say which have been consumed. "
            "Leave it out."
        )


def _length_of(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not (
        isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    ):
        raise UsageError(
            "ElasticDataLoader needs a map-style dataset, with `__getitem__` and `__len__`, not a "
            f"{type(dataset).__name__}. For an iterable one, use torchdata's `StatefulDataLoader` "
            "inside `PerRank`."
        )
    return len(dataset)


def _rank_and_size(group: Any) -> tuple[int, int]:
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if group is None:
        if os.environ.get("WORLD_SIZE", "1").strip() not in ("", "0", "1"):
            raise UsageError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']} but there is no process group, so each "
                "process would train on all the samples. Call `init_process_group` first."
            )
        return 0, 1
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(
            "`process_group` is not a group that this rank is in. Pass its data-parallel group, "
            'such as `mesh["dp"].get_group()`.'
        )
    return group.rank(), group.size()


def _check_skipped(saved: Any, state: Any, path: str) -> tuple[str, str, str] | None:
    """An offset counts the samples of one order, so it cannot be carried into another."""
    deciding = ("shuffle", "seed", "dataset_length") if state["shuffle"] else ("shuffle",)
    changed = [name for name in deciding if saved.get(name) != state[name]]
    if not (changed and state["offset"]):
        return None
    return (
        f"is {state['offset']} samples into an epoch",
        f"has another {changed[0]}, which would repeat some samples and miss others,",
        f'Name "{path}/offset" in `skip=` too, to begin that epoch again in the new order.',
    )


_HANDLER = handlers.Handler(settings=_SETTINGS, check_skipped=_check_skipped)
handlers.register("shardkeep", "ElasticDataLoader", _HANDLER)
