"""The option ``device``."""

import torch

from safegym.core.errors import InputError


def find_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index.isdecimal() or name == kind):
        raise InputError(f"agent option device={name!r}: use cpu, cuda or cuda:N")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"device={name} is not available to this build of torch on this machine: use device=cpu")
    return torch.device(name)
