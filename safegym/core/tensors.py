"""Several dicts of arrays within one flat dict, as safetensors stores them."""

from safegym.core.types import Tensors


def nest(**parts: Tensors) -> Tensors:
    return {f"{prefix}.{name}": values for prefix, part in parts.items() for name, values in part.items()}


def part(tensors: Tensors, prefix: str) -> Tensors:
    start = f"{prefix}."
    return {name.removeprefix(start): values for name, values in tensors.items() if name.startswith(start)}
