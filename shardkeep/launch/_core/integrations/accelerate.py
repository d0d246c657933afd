"""Saves and restores the position of a data loader that Accelerate has prepared.

Such a loader keeps no position, or one that lacks its epoch and its shuffle. So from the first call
that is given one, each pass over it is tracked. A pass that was under way is resumed by starting it
again with the generator states that it started with, and skipping the batches that were used. A
stateful loader first seeks to just before the last of those. At another world size the pass starts
in the same order, and skips as many samples.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import random
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from shardkeep.common import torch_private, versions
from shardkeep.errors import StateMismatchError, warn
from shardkeep.launch._core import sample_order
from shardkeep.launch._core.integrations import torchdata
from shardkeep.launch._core.sample_order import is_stream
from shardkeep.state import generators, handlers
from shardkeep.state.problems import Refusal

_PACE = "steps_per_update"
_RNG_STATES = 2
"""How many generator states to keep.

The loader fetches one batch ahead, so the last two fetches made the last and the next batch.
"""
_REPLAYED = _RNG_STATES + 1
"""How many batches are replayed after a seek. The first fetch prefetches a second batch."""


@dataclasses.dataclass
class _Pass:
    """One iteration over a loader, as far as it has come."""

    start: dict[str, Any]
    """Everything that decided its order and its workers' seeds."""
    count: int = 0
    rng_states: deque[Any] = dataclasses.field(default_factory=lambda: deque(maxlen=_RNG_STATES))
    """The global generators before each of the last fetches."""
    loader_states: deque[Any] = dataclasses.field(
        default_factory=lambda: deque(maxlen=_REPLAYED + 1)
    )
    """A stateful loader's own state after each of the last batches."""
    last: list[tuple[torch.Tensor, int]] = dataclasses.field(default_factory=list)
    """The tensors of the last batch, each with its version."""


class Position:
    """Tracks one loader, and is saved in its place. It does not keep the loader alive."""

    def __init__(self, loader: Any) -> None:
        self._reference = weakref.ref(loader)
        self._pass: _Pass | None = None
        self._restored: dict[str, Any] | None = None
        """What was loaded, until the loader is iterated."""
        self._missed_the_start = self._is_under_way()
        """Whether a pass had begun before the loader was tracked."""

    @property
    def _loader(self) -> Any:
        return self._reference()

    def _is_under_way(self) -> bool:
        begun = self._loader.gradient_state.dataloader_references
        return any(it is self._loader for it in begun)

    def state_dict(self) -> dict[str, Any]:
        if self._restored:
            return self._restored
        if self._missed_the_start and self._is_under_way():
            raise Refusal(
                "a loader of Accelerate's in an epoch that began before Shardkeep was given it",
                "Pass the state to `resume` before the loop, on a new root too, or save it there.",
            )
        loader, now = self._loader, self._pass
        state = {"length": _length(loader), "next": _start_of(loader), "pass": None}
        if now and now.count:
            is_ended = loader.end_of_dataloader
            state["pass"] = {
                "start": now.start,
                "count": now.count,
                "is_ended": is_ended,
                "draws": list(now.rng_states),
                "seek": now.loader_states[0]
                if len(now.loader_states) > _REPLAYED and not is_ended
                else None,
                "digests": _digests(now.last),
                "batching": _batching(loader),
            }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loader = self._loader
        if state.keys() != {"length", "next", "pass"}:
            raise StateMismatchError("What was saved there is not a loader of Accelerate's.")
        is_midway = state["pass"] and not state["pass"]["is_ended"]
        if is_midway and state["length"] != _length(loader):
            raise StateMismatchError(
                f"The loader had {state['length']} batches and has {_length(loader)} now, so its "
                "place in the epoch is lost. Use the same data and batch size, or leave it out."
            )
        loader.set_epoch(state["next"]["epoch"])
        _set_own_generators(loader, state["next"])
        self._restored, self._pass, self._missed_the_start = state, None, False

    def batches(self, loader: Any, begin: Any) -> Iterator[Any]:
        """Iterate, resuming a restored pass.

        `begin` is the `__iter__` of the loader's own class.
        """
        restored, self._restored, self._missed_the_start = self._restored, None, False
        saved = restored and restored["pass"]
        if saved and saved["start"]["epoch"] != loader.iteration:
            saved = None  # The caller has gone on to another epoch, with `set_epoch`.
        if restored and not (saved and not saved["is_ended"]):
            _prime(loader, restored["next"], None)
        if saved and saved["is_ended"]:
            loader.iteration += 1
            return
        if saved:
            now, batches = _replay(loader, begin, saved)
        else:
            now, batches = _Pass(_start_of(loader) | {"global": _global()}), begin(loader)
        self._pass = now
        while (batch := _fetch(loader, now, batches)) is not _END:
            yield batch
        if self._pass is now:
            self._pass = None


_END = object()
_positions: weakref.WeakKeyDictionary[Any, Position] = weakref.WeakKeyDictionary()


def position_of(loader: Any) -> Position:
    if loader not in _positions:
        versions.require("huggingface", "accelerate")
        _positions[loader] = Position(loader)
        # The loader overrides `__class__` with a property, to pass for one of torch's.
        kind: Any = type(loader)
        object.__dict__["__class__"].__set__(loader, _tracked(kind))
    return _positions[loader]


@functools.cache
def _tracked(kind: Any) -> type:
    if getattr(kind, "is_tracked", False):
        return kind

    def __iter__(self: Any) -> Iterator[Any]:
        return position_of(self).batches(self, kind.__iter__)

    return type(kind.__name__, (kind,), {"__iter__": __iter__, "is_tracked": True})


def _fetch(loader: Any, now: _Pass, batches: Iterator[Any]) -> Any:
    now.rng_states.append(_global())
    if (batch := next(batches, _END)) is not _END:
        now.count += 1
        now.last = [(it, torch_private.version(it)) for it in _tensors(batch)]
        if _can_seek(loader):
            now.loader_states.append(loader.dl_state_dict)
    return batch


def _can_seek(loader: Any) -> bool:
    """Whether the loader's own state can be used to seek.

    A dispatcher's state is that of some batches later, and a stream may have none at all.
    """
    if not loader.use_stateful_dataloader or sample_order.is_dispatcher(loader):
        return False
    return not is_stream(loader) or hasattr(loader.dataset, "state_dict")


def _replay(loader: Any, begin: Any, saved: dict[str, Any]) -> tuple[_Pass, Iterator[Any]]:
    start, count = saved["start"], saved["count"]
    with _keeping_global(), _starting_as(loader, start):
        has_sought = _prime(loader, start, saved["seek"])
        _set_global(start["global"])
        now, batches = _Pass(start, count - _REPLAYED if has_sought else 0), begin(loader)
        now.loader_states.extend([saved["seek"]] if has_sought else [])
        while now.count < count:
            if (left := count - now.count) <= len(saved["draws"]):
                _set_global(saved["draws"][-left])
            if _fetch(loader, now, batches) is _END:
                raise StateMismatchError(
                    f"The loader ended after {now.count} batches, but {count} of this epoch had "
                    "been used when it was saved. Use the same data, or leave the loader out."
                )
    pairs = zip(saved["digests"], _digests(now.last), strict=False)
    if any(before is not None and before != again for before, again in pairs):
        warn(
            f"The loader has resumed after batch {count} of epoch {start['epoch']}, but that batch "
            "came out differently, so the next ones may too. Either the data has changed, or it "
            "draws from a generator that is not restored, such as a persistent worker's, or a "
            "worker's under `use_stateful_dataloader`."
        )
    return now, batches


@contextlib.contextmanager
def _starting_as(loader: Any, start: dict[str, Any]) -> Iterator[None]:
    """Within this, a pass begins with the order and the workers' seeds that `start` has."""
    _set_own_generators(loader, start)
    base, sampler = loader.base_dataloader, _shuffler(loader)
    with contextlib.ExitStack() as stack:
        if sampler is not None and start.get("sampler_has_generator") is False:
            stack.callback(setattr, sampler, "generator", sampler.generator)
            sampler.generator = None
        if seed := start.get("worker_seed"):
            stack.callback(setattr, base, "worker_init_fn", base.worker_init_fn)
            base.worker_init_fn = functools.partial(_reseed_worker, seed, base.worker_init_fn)
        yield


def _reseed_worker(seed: int, worker_init_fn: Any, worker: int) -> None:
    _set_global(_seeded(generators.digest([seed, worker])))
    if worker_init_fn:
        worker_init_fn(worker)


def _start_of(loader: Any) -> dict[str, Any]:
    base, sampler = loader.base_dataloader, _shuffler(loader)
    has_iterator = torch_private.has_iterator(base)
    return {
        "epoch": loader.iteration,
        "generators": [it.get_state().numpy().tobytes() for it in _own_generators(loader)],
        "sampler_has_generator": None if sampler is None else sampler.generator is not None,
        "has_workers": has_iterator and loader.persistent_workers,
        "was_made_ahead": loader.use_stateful_dataloader and torchdata.has_unused_iterator(base),
    }


def _prime(loader: Any, start: dict[str, Any], seek: Any) -> bool:
    """Prepare the loader to replay a pass, and return whether it will seek.

    If the saved loader had an iterator, one is created now, because that consumes random numbers.
    """
    base, is_ahead = loader.base_dataloader, start["was_made_ahead"]
    # The workers of an iterator that was made ahead had drawn their order before `start`.
    is_drawn = is_ahead and base.num_workers and not is_stream(base)
    seeks = bool(seek) and _can_seek(loader) and not (is_drawn or start["has_workers"])
    if loader.use_stateful_dataloader and (seeks or not is_ahead):
        base.load_state_dict(seek if seeks else {})
    has_iterator = torch_private.has_iterator(base)
    if not has_iterator and (start["has_workers"] or (is_ahead and loader.use_stateful_dataloader)):
        own = _start_of(loader)
        with _keeping_global():
            if is_ahead:
                base.state_dict()
            else:
                iter(base)
        _set_own_generators(loader, own)
    return seeks


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _own_generators(loader: Any) -> list[torch.Generator]:
    """The generators of the loader, its samplers and its dataset.

    A seedable sampler's is left out.
    """
    found, waiting = {}, [loader.base_dataloader]
    for holder in waiting:
        attributes = getattr(holder, "__dict__", {})
        is_seeded = "initial_seed" in attributes
        if isinstance(generator := attributes.get("generator"), torch.Generator) and not is_seeded:
            found[id(generator)] = generator
        inner = (attributes.get(name) for name in ("sampler", "batch_sampler", "dataset"))
        waiting += [it for it in inner if it is not None and all(it is not w for w in waiting)]
    return list(found.values())


def _shuffler(loader: Any) -> Any:
    """The sampler, if Accelerate gives it a generator on several ranks, and none on one."""
    sampler = sample_order.sampler_of(loader)
    if not hasattr(sampler, "generator") or hasattr(sampler, "initial_seed"):
        return None
    is_loaders = sampler.generator is not None and sampler.generator is loader.generator
    return None if is_loaders else sampler


def _set_own_generators(loader: Any, start: dict[str, Any]) -> None:
    sampler, had_generator = _shuffler(loader), start.get("sampler_has_generator")
    if sampler is not None and had_generator and sampler.generator is None:
        sampler.generator = torch.Generator()
    unsaved = sampler.generator if sampler is not None and had_generator is False else None
    own, states = [it for it in _own_generators(loader) if it is not unsaved], start["generators"]
    if len(own) != len(states):
        raise StateMismatchError(
            f"The loader shuffled with {len(states)} generators of its own, and has "
            f"{len(own)} now. Build it as it was, or leave it out."
        )
    for generator, state in zip(own, states, strict=True):
        generator.set_state(_as_tensor(state))


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _global() -> tuple[Any, Any, bytes]:
    """The host's generators, from which samplers, datasets and collators draw."""
    return (
        random.getstate(),
        np.random.get_state(legacy=False),
        torch.get_rng_state().numpy().tobytes(),
    )


def _seeded(seed: int) -> tuple[Any, Any, bytes]:
    """What `_global` gives for new streams."""
    return (
        random.Random(seed).getstate(),
        np.random.RandomState(np.random.MT19937(seed)).get_state(legacy=False),
        torch.Generator().manual_seed(seed).get_state().numpy().tobytes(),
    )


def _set_global(state: tuple[Any, Any, bytes]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(_as_tensor(state[2]))


@contextlib.contextmanager
def _keeping_global() -> Iterator[None]:
    before = _global()
    try:
        yield
    finally:
        _set_global(before)


def _tensors(batch: Any) -> Iterator[torch.Tensor]:
    if type(batch) is torch.Tensor and batch.layout is torch.strided and not batch.is_inference():
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors(item)


def _digests(last: list[tuple[torch.Tensor, int]]) -> list[str | None]:
    """A hash of a sample of each tensor, or None if the caller has changed it in place."""

    def digest(tensor: torch.Tensor) -> str:
        flat = tensor.detach().flatten()
        sample = flat[:: len(flat) // 4096 + 1].cpu().clone(memory_format=torch.contiguous_format)
        return xxhash.xxh3_64_hexdigest(sample.view(torch.uint8).numpy().tobytes())

    return [digest(it) if torch_private.version(it) == version else None for it, version in last]


def _world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _batching(loader: Any) -> dict[str, Any] | None:
    """How the ranks take the samples. None if that may decide their order."""
    samples = sample_order.global_batch(loader, _world_size())
    if samples is None or not getattr(loader.batch_sampler, "even_batches", True):
        return None
    return {
        "samples": samples,
        "accumulation": loader.gradient_state.num_steps,
        "epoch": None if is_stream(loader) else len(sample_order.sampler_of(loader)),
    }


def _reshard(loader: Any, saved_by_rank: list[Any], rank: int, world_size: int) -> dict[str, Any]:
    """The position after as many samples of the same order, with new draws for the dataset."""
    state = saved_by_rank[rank % len(saved_by_rank)]
    if not isinstance(state, dict) or not (saved := state.get("pass")) or saved["is_ended"]:
        return state
    start, now = saved["start"], _batching(loader)
    # The workers of an iterator that was made ahead had drawn their order before `start`.
    is_drawn = start["was_made_ahead"] and loader.num_workers and not is_stream(loader)
    count = sample_order.batches_used(
        saved["count"], None if is_drawn else saved.get("batching"), now
    )
    seed, draws = generators.digest([start["global"], saved["draws"], rank, world_size]), []
    if not is_stream(loader):  # A stream's draws may decide its order.
        start = start | {"worker_seed": seed}
        draws = [_seeded(seed)] if count > 1 else []  # The first fetch draws the order.
    changes = {"start": start, "count": count, "draws": draws, "seek": None, "digests": []}
    return state | {"length": _length(loader), "pass": saved | changes | {"batching": now}}


def _template(loader: Any) -> dict[str, Any]:
    """A restore needs nothing of the present position, which may be unknown."""
    position_of(loader)
    return {}


def _pace(scheduler: Any) -> int:
    """A prepared scheduler takes one step for each rank in every update, unless told otherwise."""
    return _world_size() if scheduler.step_with_optimizer and not scheduler.split_batches else 1


def _load_scheduler(scheduler: Any, state: dict[str, Any]) -> None:
    state = dict(state)
    if (saved := state.pop(_PACE, _pace(scheduler))) != _pace(scheduler):
        raise StateMismatchError(
            f"Accelerate stepped the scheduler {saved} times in each update, and would step it "
            f"{_pace(scheduler)} times now, which changes the schedule. Name it in `skip=`, and "
            "step it up to the resumed update. `step_scheduler_with_optimizer=False` avoids this."
        )
    scheduler.load_state_dict(state)


_SCHEDULER = handlers.Handler(
    state_dict=lambda scheduler: scheduler.state_dict() | {_PACE: _pace(scheduler)},
    template=lambda scheduler: scheduler.state_dict(),
    load_state_dict=_load_scheduler,
)
handlers.register("accelerate", "AcceleratedScheduler", _SCHEDULER)

_HANDLER = handlers.Handler(
    state_dict=lambda loader: position_of(loader).state_dict(),
    template=_template,
    load_state_dict=lambda loader, state: position_of(loader).load_state_dict(state),
    before_restore=position_of,
    is_per_rank=True,
    reshard=_reshard,
)
handlers.register("accelerate", "DataLoaderShard", _HANDLER)
handlers.register("accelerate", "DataLoaderDispatcher", _HANDLER)
