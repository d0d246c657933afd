"""Where the tests' tensors are. Import this before torch.

With TEST_GPU unset they are on the host. "simulated" gives this process, and the ranks that it
starts, the two devices of `simulator.cpp`; "real" uses the GPUs that are there.
"""

import contextlib
import importlib
import io
import os
import warnings

import cloudpickle

KIND = os.environ.get("TEST_GPU")
IS_SIMULATED = KIND == "simulated"
DEVICE = "cuda" if KIND else "cpu"
_kept = []

if IS_SIMULATED:
    from harness.gpu import simulator

    simulator.install()


@contextlib.contextmanager
def by_default(wanted=True):
    """While this holds, and there is a GPU, a tensor is made on it unless it names a device."""
    import torch

    with torch.device(DEVICE) if KIND and wanted else contextlib.nullcontext():
        yield


def backend(ranks):
    """NCCL takes one rank for each GPU. Ranks that share one use gloo."""
    import torch

    has_enough = KIND == "real" and ranks <= torch.cuda.device_count()
    return "cpu:gloo,cuda:nccl" if has_enough else "gloo"


def gather_through_the_host():
    """For ranks that share a real GPU.

    With CUDA tensors, gloo's coalesced all-gather, which `full_tensor` uses, crashes in torch 2.11.
    """
    import torch

    def gather(outputs, inputs, *rest):
        on_host = [[tensor.cpu() for tensor in tensors] for tensors in (outputs, inputs)]
        work = torch.ops.c10d.allgather_into_tensor_coalesced_(*on_host, *rest)
        torch.distributed.Work.unbox(work).wait()
        for output, gathered in zip(outputs, on_host[0], strict=True):
            output.copy_(gathered)
        return work

    _kept.append(library := torch.library.Library("c10d", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("allgather_into_tensor_coalesced_", gather, "CUDA")


def need_devices(count):
    import torch

    if KIND == "real" and count > torch.cuda.device_count():
        importlib.import_module("pytest").skip(f"needs {count} GPUs")


def dumps(value):
    """Pickle for another process, with the tensors on the host."""
    import torch

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, it):
            if type(it) is torch.Tensor and it.is_cuda:
                return it.detach().cpu().__reduce_ex__(4)
            return super().reducer_override(it)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
