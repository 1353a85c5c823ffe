"""The properties of a GPU by which kernels and their tiles are chosen.

scripts/verify/kernel_fit.py checks those choices for each architecture.
"""

from typing import Any

import torch

# The major compute capabilities of the H100 and H200, and of the B200.
HOPPER = 9
DATA_CENTRE_BLACKWELL = 10


def major_capability(device: torch.device) -> int:
    major: int = torch.cuda.get_device_properties(device).major
    return major


def shared_memory_bytes(device: torch.device) -> int:
    """Return the most shared memory that one block of a kernel may use."""
    properties: Any = torch.cuda.get_device_properties(device)
    size: int = properties.shared_memory_per_block_optin
    return size
