"""The option ``device``."""

import torch

from safegym.core.errors import InputError


def find_device(name: str) -> torch.device:
    """Return the device ``cpu``, ``cuda`` or ``cuda:N``. Any other, or one that this machine lacks, is refused."""
    device_type, colon, index = name.partition(":")
    if device_type not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise InputError(f"agent option device={name!r}: use cpu, cuda or cuda:N")
    if device_type == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"device={name} is not available to this build of torch on this machine: use device=cpu")
    return torch.device(name)
