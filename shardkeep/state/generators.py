"""Reads and sets the global random generators of Python, NumPy, torch and the devices."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from shardkeep.common import devices
from shardkeep.errors import StateMismatchError, warn


def state_of(held: Sequence[torch.device]) -> dict[str, Any]:
    """The generators' state. `held` are the devices that the state's tensors are on.

    The current device is included too, if this process has used it.
    """
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    in_use = devices.in_use()
    current = [it for it in in_use if it == devices.current() and it not in held]
    if generators := [devices.rng_state(device) for device in held or current or in_use[:1]]:
        state["device"] = generators[0]
    if generators[1:]:
        state["further_devices"] = generators[1:]
    if held and current:
        state["current_device"] = devices.rng_state(current[0])
    return state


def load(held: Sequence[torch.device], state: dict[str, Any]) -> None:
    """Set the generators. The saved devices' go to `held` in order, whichever devices those are."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "device" not in state:
        return
    saved = [state["device"], *state.get("further_devices", ())]
    if (current := devices.current()) is None:
        warn("The device's random generator was not restored: there is no device here.")
        return
    in_use = devices.in_use()
    targets = held or ([current] if current in in_use else in_use[:1] or [current])
    if not held and "current_device" in state:  # None of `saved` is the current device's.
        targets = [it for it in in_use if it != current]
    saved += [digest([saved, position]) for position in range(len(saved), len(targets))]
    for device, generator in zip(targets, saved, strict=False):
        _set_device(generator, device)
    if "current_device" in state and current not in targets:
        _set_device(state["current_device"], current)


def _set_device(generator: torch.Tensor | int, device: torch.device) -> None:
    """An int is the seed of a new stream."""
    if isinstance(generator, int):
        devices.seed_rng(generator, device)
    else:
        devices.set_rng_state(generator, device)


def resharded(
    saved_by_rank: Sequence[dict[str, Any] | None],
    rank: int,
    world_size: int,
    first_alike: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """This rank's generators at another world size. None of them replays a draw.

    `first_alike` gives, for each generator, the lowest rank that this job has seeded as it has this
    one. Those ranks share a stream, as a tensor-parallel group must, and no others do. If all
    the saving ranks had one stream, the ranks that are seeded as rank 0 is go on with it.
    """
    saved = [state for state in saved_by_rank if state is not None]
    result = {}
    for name, own in saved[rank % len(saved)].items():
        digests = [digest(state[name]) for state in saved if name in state]
        stream = (first_alike or {}).get(name, rank)
        if len(set(digests)) == 1 and stream == 0:
            result[name] = own
        else:
            result[name] = _new_stream(name, own, digest([name, digests, world_size, stream]))
    return result


def _new_stream(name: str, saved: Any, seed: int) -> Any:
    """What takes the place of the item `name` of `state_of`, for a generator with that seed."""
    if name == "python":
        return random.Random(seed).getstate()
    if name == "numpy":
        bit_generator = getattr(np.random, saved["bit_generator"], np.random.MT19937)
        return np.random.RandomState(bit_generator(seed)).get_state(legacy=False)
    if name == "torch":
        return torch.Generator(device=devices.HOST).manual_seed(seed).get_state()
    if name in ("device", "current_device"):
        return seed
    if name == "further_devices":
        return [digest([seed, position]) for position in range(len(saved))]
    raise StateMismatchError(
        f"No stream can be derived for {name}: use `PerRank(RNG(), reshard=...)`."
    )


def digest(state: Any) -> int:
    """A 63-bit hash of a generator's state, which is the same on every host."""
    if isinstance(state, torch.Tensor | np.ndarray):
        state = state.tolist()
    if isinstance(state, dict):
        state = sorted(state.items())
    if isinstance(state, list | tuple) and set(map(type, state)) != {int}:
        state = [digest(item) for item in state]
    text = repr(list(state) if isinstance(state, tuple) else state)
    return xxhash.xxh3_64_intdigest(text.encode()) >> 1
