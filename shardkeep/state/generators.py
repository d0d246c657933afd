"""Reads and sets the global random generators of Python, NumPy, torch and the devices."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shardkeep.common import devices
from shardkeep.errors import warn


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
    if len(targets) != len(saved):
        warn(
            f"The random generators of {len(saved)} devices were saved, and the state is on "
            f"{len(targets)}. Only the first {min(len(saved), len(targets))} were restored."
        )
    for device, generator in zip(targets, saved, strict=False):
        devices.set_rng_state(generator, device)
    if "current_device" in state and current not in targets:
        devices.set_rng_state(state["current_device"], current)
