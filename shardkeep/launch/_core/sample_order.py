"""Whether a loader of Accelerate's gives its samples in one order, however they are batched."""

from __future__ import annotations

from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from shardkeep.errors import StateMismatchError

_SAMPLERS = {
    *("SequentialSampler", "RandomSampler", "SeedableRandomSampler"),
    *("SubsetRandomSampler", "WeightedRandomSampler"),
}
"""Those that know nothing of ranks and batches. Another may, as one that groups by length does."""


def is_dispatcher(loader: Any) -> bool:
    return hasattr(loader, "slice_fn")


def is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def _is_shard(part: Any) -> bool:
    return type(part).__name__ in ("BatchSamplerShard", "IterableDatasetShard")


def _batch_sampler(loader: Any) -> Any:
    outer = loader.base_dataloader.batch_sampler
    return outer.batch_sampler if _is_shard(outer) else outer


def sampler_of(loader: Any) -> Any:
    """The sampler that decides the order. None for a stream, or a batch sampler of the user's."""
    batches = _batch_sampler(loader)
    return batches.sampler if type(batches) is BatchSampler and not is_stream(loader) else None


def global_batch(loader: Any, world_size: int) -> int | None:
    """How many samples the ranks take together from one batch each, or from one that they split.

    None if the order of the samples may depend on the batch size or on the number of ranks.
    """
    base, size = loader.base_dataloader, getattr(_batch_sampler(loader), "batch_size", None)
    if is_stream(loader):
        if size is None or base.num_workers > 1:  # Workers take turns, a batch at a time.
            return None
        if _is_shard(base.dataset):
            return int(size * base.dataset.num_processes)
        if world_size > 1 and not is_dispatcher(loader):  # Each rank reads files of its own.
            return None
    elif size is None or type(sampler_of(loader)).__name__ not in _SAMPLERS:
        return None
    if is_dispatcher(loader):
        return int(size if loader.split_batches else size * loader.state.num_processes)
    if not _is_shard(shard := base.batch_sampler):
        return int(size)
    return int(size if shard.split_batches else size * shard.num_processes)


def batches_used(count: int, before: dict[str, Any] | None, now: dict[str, Any] | None) -> int:
    """How many of this job's batches hold the samples that `count` of the saved ones did."""
    otherwise = "Or name the loader in `skip=`, to begin the epoch again."
    if before is None or now is None:
        raise StateMismatchError(
            "The order of the loader's samples may depend on the number of ranks. Resume on as "
            f"many as saved it, or from the end of an epoch. {otherwise}"
        )
    step_before, step_now = (it["samples"] * it["accumulation"] for it in (before, now))
    if step_before != step_now:
        raise StateMismatchError(
            f"A step took {step_before} samples over all ranks, and takes {step_now} now. Change "
            f"the batch size or `gradient_accumulation_steps` to match. {otherwise}"
        )
    if before["epoch"] != now["epoch"]:
        raise StateMismatchError(
            f"An epoch had {before['epoch']} samples, and has {now['epoch']} now. Use the same "
            f"data. {otherwise}"
        )
    batches, rest = divmod(count * before["samples"], now["samples"])
    if rest:
        raise StateMismatchError(
            "The loader was saved within a step. Resume with the same batch size over all ranks, "
            f"and save only when `accelerator.sync_gradients` is true. {otherwise}"
        )
    return int(batches)
