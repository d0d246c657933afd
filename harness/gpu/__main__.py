"""Print how many pytest workers this host's cores and its first GPU have room for."""

import os

import torch

CORES_PER_WORKER = 2
BYTES_PER_WORKER = 8 << 30
"""A worker and its ten ranks each have a context on the GPU. On an H100 those take 5 GiB in all."""

memory = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0
print(max(1, min(os.cpu_count() // CORES_PER_WORKER, memory // BYTES_PER_WORKER)))
