"""Every call that Shardkeep makes to an accelerator's runtime.

CUDA has a fast path: copies between pinned memory and the device are queued on the caller's stream.
Any other accelerator gets copies that block, one at a time.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from shardkeep.common import torch_private

HOST = torch.device("cpu")
Moves = tuple[torch.device | None, torch.device | None]
"""Where new tensors go that were saved from the host, and from a device. None is the same kind."""
_PORTABLE = 1
"""cudaHostRegister's flag for memory that counts as pinned on every device."""
_plain_path = threading.Lock()


def asynchronous(devices: Iterable[torch.device | None]) -> set[torch.device]:
    """Those of the devices whose copies are queued on a stream, that is, CUDA's."""
    return {device for device in devices if device is not None and device.type == "cuda"}


def one_at_a_time(*tensors: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """A context for copying these. MPS, for one, may abort if two threads use it at once."""
    is_plain = any(not (tensor.is_cpu or tensor.is_cuda) for tensor in tensors)
    return _plain_path if is_plain else contextlib.nullcontext()


def _kind() -> torch.device | None:
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def current() -> torch.device | None:
    """The accelerator that new tensors would go to, if there is one."""
    kind = _kind()
    return kind and torch.device(kind.type, torch.accelerator.current_device_index())


def in_use() -> list[torch.device]:
    """The devices on which this process may have work queued. Asking starts none of them."""
    kind = torch.accelerator.current_accelerator()
    if kind is None or not getattr(torch.get_device_module(kind), "is_initialized", _kind)():
        return []
    if kind.type != "cuda":
        return [device] if (device := current()) else []
    indexes = range(torch.accelerator.device_count())
    return [torch.device("cuda", i) for i in indexes if torch_private.has_context(i)]


def finish_callers_work() -> None:
    """Wait for the caller's stream on each device. It may hold a copy into a host tensor."""
    for device in in_use():
        if device.type == "cuda":
            torch.accelerator.current_stream(device).synchronize()
        else:
            torch.accelerator.synchronize(device)


def synchronize(devices: Iterable[torch.device | None]) -> None:
    """`finish_callers_work`, and wait for every other stream of these devices too."""
    finish_callers_work()
    for device in asynchronous(devices):
        torch.cuda.synchronize(device)  # See `Marker`.


def is_available(device_type: str) -> bool:
    return device_type == HOST.type or torch.get_device_module(device_type).is_available()


def rng_state(device: torch.device) -> torch.Tensor:
    return torch.get_device_module(device).get_rng_state(device)


def set_rng_state(state: torch.Tensor, device: torch.device) -> None:
    torch.get_device_module(device).set_rng_state(state, device)


def seed_rng(seed: int, device: torch.device) -> None:
    with torch.accelerator.device_index(device.index):
        torch.get_device_module(device).manual_seed(seed)


def pin(memory: torch.Tensor, device: torch.device) -> bool:
    """Let devices copy to and from this host memory directly. Copies work even if that fails."""
    with torch.accelerator.device_index(device.index):
        if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), _PORTABLE)):
            # CUDA raises the error at the next kernel launch, which must not be the caller's.
            # Filling with zeros would not do, since that may be a memset and no kernel.
            with contextlib.suppress(RuntimeError):
                torch.empty(1, device=device).add_(1)
            return False
    return True


def unpin(memory: torch.Tensor, device: torch.device) -> None:
    """Undo `pin`, from any thread.

    A new thread's current device is the first, and a call there would create a context on it.
    """
    with torch.accelerator.device_index(device.index):
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def pinned_empty(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory for an asynchronous copy from the device. It is pinned if that is possible."""
    with contextlib.suppress(RuntimeError):
        if device.type == "cuda":
            with torch.accelerator.device_index(device.index):
                return torch.empty(count, dtype=dtype, device=HOST, pin_memory=True)
    return torch.empty(count, dtype=dtype, device=HOST)


class Marker:
    """A point in the caller's stream on some devices, after the work queued there so far.

    The events and the `synchronize` of `torch.accelerator` end by setting the current device again,
    which from CUDA 12 on creates a context there. Those of `torch.cuda` do not.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._events = [torch.cuda.current_stream(it).record_event() for it in devices]

    def wait(self) -> None:
        for event in self._events:
            event.synchronize()


class SideStreams:
    """A stream for each device, beside the caller's. It is kept, and so is its scratch memory."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}

    @contextlib.contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        """Queue the block's work there. The device is set first, for the reason in `unpin`."""
        with torch.accelerator.device_index(device.index):
            if device not in self._streams:
                self._streams[device] = torch.cuda.Stream(device)
            with torch.cuda.stream(self._streams[device]):
                yield
