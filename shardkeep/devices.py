"""Every call that Shardkeep makes to an accelerator's runtime."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from shardkeep.errors import log

HOST = torch.device("cpu")
_PORTABLE = 1
"""cudaHostRegister's flag for memory that counts as pinned on every device."""


def with_queues(devices: Iterable[torch.device | None]) -> set[torch.device]:
    """Those of the devices whose work runs behind the caller, in streams."""
    return {device for device in devices if device is not None and device.type == "cuda"}


def synchronize(devices: Iterable[torch.device | None]) -> None:
    """Wait for all the work that is queued on these devices, in any stream."""
    for device in with_queues(devices):
        torch.cuda.synchronize(device)


def accelerator() -> torch.device | None:
    """The kind of accelerator that this process can use, if there is one."""
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def is_available(device_type: str) -> bool:
    return device_type == HOST.type or torch.get_device_module(device_type).is_available()


def rng_state() -> torch.Tensor | None:
    """The current device's generator, unless asking would create a context on an unused device."""
    if (device := accelerator()) is None:
        return None
    module = torch.get_device_module(device)
    return module.get_rng_state() if getattr(module, "is_initialized", lambda: True)() else None


def set_rng_state(state: torch.Tensor) -> bool:
    """Set the current device's generator. False if there is no device."""
    if (device := accelerator()) is not None:
        torch.get_device_module(device).set_rng_state(state)
    return device is not None


def pin(memory: torch.Tensor, device: torch.device) -> bool:
    """Let devices copy to and from this host memory directly. Copies work even if that fails."""
    with torch.cuda.device(device):
        if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), _PORTABLE)):
            log.warning("Cannot pin %d MiB of memory; copies will be slower.", len(memory) >> 20)
            # CUDA raises the error at the next kernel launch, which must not be the caller's.
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device=device)
            return False
    return True


def unpin(memory: torch.Tensor, device: torch.device) -> None:
    """Undo `pin`, from any thread.

    A new thread's current device is the first, and a call there would create a context on it.
    """
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


class SideStreams:
    """A stream for each device, on which a save's copies to the host are queued."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    @contextlib.contextmanager
    def after_queued_work(self, devices: Iterable[torch.device]) -> Iterator[list[Any]]:
        """Make the side streams current, behind the caller's work so far; wait for them on exit."""
        streams = []
        with contextlib.ExitStack() as stack:
            for device in devices:
                if device not in self._streams:
                    self._streams[device] = torch.cuda.Stream(device)
                stream = self._streams[device]
                stream.wait_stream(torch.cuda.current_stream(device))
                stack.enter_context(torch.cuda.device(device))
                stack.enter_context(torch.cuda.stream(stream))
                stack.callback(stream.synchronize)
                streams.append(stream)
            yield streams


class Marker:
    """A point in some streams, after the work that has been queued on them so far."""

    def __init__(self, streams: Iterable[Any]) -> None:
        self._events = [stream.record_event() for stream in streams]

    def wait(self) -> None:
        for event in self._events:
            event.synchronize()
