"""DeepSpeed and torch_checkpointing, which the Makefile installs apart from the other packages.

transformers, Accelerate and Lightning behave differently once they can import DeepSpeed. So only
a process that is started for one of these tools calls this module's functions.
"""

import os
import sys
from pathlib import Path

FOLDER = Path(sys.prefix, "other_tools")


def import_deepspeed():
    """DeepSpeed for the CPU. It would otherwise compile an all-reduce over shared memory."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    sys.path.append(str(FOLDER))
    import deepspeed.comm.torch

    deepspeed.comm.torch.build_shm_op = lambda: None
    return deepspeed


def import_torch_checkpointing():
    sys.path.append(str(FOLDER))
    import torch_checkpointing

    return torch_checkpointing
