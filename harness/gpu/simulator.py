"""Builds the simulated GPU, and points the Python side of `torch.cuda` at it.

It models the order of copies in streams, pinning, contexts and memory. It does not model NCCL,
the devices' generators, CUDA graphs or speed, and its kernels are the CPU's.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import types
import warnings
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".cpp")
_COLLECTIVES = (
    "allreduce_",
    "broadcast_",
    "allgather_",
    "_allgather_base_",
    "_reduce_scatter_base_",
)
_MORE_COLLECTIVES = ("scatter_", "allgather_into_tensor_coalesced_", "barrier")
_kept = []


class Counters(ctypes.Structure):
    """Since `reset`: kernels and copies, the host's waits, a mask of the devices that were used,
    the most bytes held, the threads that made a call, and the copies that were only queued."""

    _fields_ = [
        (name, ctypes.c_long)
        for name in (
            *("operations", "waits", "touched", "contexts", "bytes", "peak"),
            *("threads", "queued", "pin_fails", "has_error"),
        )
    ]


def build():
    """The library's path. It is built once for each source and torch."""
    torch = Path(importlib.util.find_spec("torch").origin).resolve().parent
    inputs = SOURCE.read_bytes() + f"{torch} {importlib.metadata.version('torch')}".encode()
    library = Path(sys.prefix, f"simulated-gpu-{hashlib.sha256(inputs).hexdigest()[:12]}.so")
    if not library.exists():
        draft = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib"]
        links = [f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run(["g++", *flags, SOURCE, "-o", draft, *links], check=True)
        draft.rename(library)
    return library


def install():
    global counters, reset, generators
    assert "torch" not in sys.modules, "torch has already found that there is no GPU"
    library = ctypes.CDLL(build())
    library.simulator_counters.restype = ctypes.POINTER(Counters)
    counters, reset = library.simulator_counters().contents, library.simulator_reset
    import torch

    generators = [torch.zeros(16, dtype=torch.uint8) for _ in range(2)]
    _replace_cuda(torch, library)
    _run_collectives_on_the_host(torch)


def _replace_cuda(torch, library):
    accelerator, address = torch.accelerator, ctypes.c_void_p

    def index(device=None):
        number = device if isinstance(device, int | None) else torch.device(device).index
        return accelerator.current_device_index() if number is None else number

    def generator(device):
        library.simulator_touch(index(device))
        return generators[index(device)]

    def resize(storage, size):
        if storage.device.type != "cuda":
            return stock_resize(storage, size)
        library.simulator_resize(address(storage._cdata), ctypes.c_size_t(size))
        return storage

    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0):
            return torch.Stream(torch.device("cuda", index(device)))

    class Device(accelerator.device_index):
        def __init__(self, device):
            super().__init__(index(device))

    def copied(storage, device):
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device)
        whole.set_(storage, 0, (storage.nbytes(),), (1,))
        return whole.to(device, copy=True).untyped_storage()

    torch.UntypedStorage.clone = lambda storage: copied(storage, storage.device)
    torch.UntypedStorage.cpu = lambda it: copied(it, "cpu") if it.device.type == "cuda" else it
    torch.UntypedStorage.to = lambda storage, device, **_: copied(storage, device)
    properties = types.SimpleNamespace(major=8, minor=0, total_memory=1, multi_processor_count=1)
    stock_resize, torch.UntypedStorage.resize_ = torch.UntypedStorage.resize_, resize
    runtime = types.SimpleNamespace(
        cudaHostRegister=lambda at, size, _: library.simulator_pin(
            address(at), ctypes.c_size_t(size)
        ),
        cudaHostUnregister=lambda at: library.simulator_unpin(address(at)),
    )
    torch._C._cuda_hasPrimaryContext = lambda number: bool(counters.contexts >> number & 1)
    vars(torch.cuda).update(
        is_available=lambda: True,
        is_initialized=lambda: bool(counters.contexts),
        is_current_stream_capturing=lambda: False,
        _lazy_init=lambda: None,
        device_count=lambda: 2,
        get_device_name=lambda device=None: "the simulated GPU",
        current_device=index,
        set_device=lambda device: accelerator.set_device_index(index(device)),
        device=Device,
        get_device_properties=lambda device=None: properties,
        Stream=Stream,
        Event=lambda *_, **__: torch.Event("cuda"),
        stream=lambda stream: stream,
        current_stream=lambda device=None: accelerator.current_stream(index(device)),
        synchronize=lambda device=None: accelerator.synchronize(index(device)),
        cudart=lambda: runtime,
        manual_seed_all=lambda seed: [it.fill_(seed % 256) for it in generators],
        manual_seed=lambda seed: generator(None).fill_(seed % 256),
        get_rng_state=lambda device=None: generator(device).clone(),
        set_rng_state=lambda state, device=None: generator(device).copy_(state),
        memory_allocated=lambda: counters.bytes,
        max_memory_allocated=lambda: counters.peak,
        reset_peak_memory_stats=lambda: setattr(counters, "peak", counters.bytes),
    )


def _run_collectives_on_the_host(torch):
    """gloo gets the same memory as host tensors, and the call waits for it."""

    def on_host(value):
        if isinstance(value, list):
            return list(map(on_host, value))
        return torch.ops.simulator.on_host(value) if isinstance(value, torch.Tensor) else value

    def through_gloo(name):
        def collective(*arguments):
            result = getattr(torch.ops.c10d, name)(*map(on_host, arguments))
            work = result[-1] if isinstance(result, tuple) else result
            torch.distributed.Work.unbox(work).wait()
            return (arguments[0], work) if isinstance(result, tuple) else work

        return collective

    _kept.append(library := torch.library.Library("c10d", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in (*_COLLECTIVES, *_MORE_COLLECTIVES):
            library.impl(name, through_gloo(name), "CUDA")
