"""Several dicts of arrays within one flat dict, as safetensors stores them."""

from safegym.core.types import Tensors


def nest(**parts: Tensors) -> Tensors:
    """Merge dicts of arrays into one, with each key prefixed by its dict's name, as in ``actor.weight``."""
    return {f"{prefix}.{name}": values for prefix, part in parts.items() for name, values in part.items()}


def part(tensors: Tensors, prefix: str) -> Tensors:
    """Return the dict that ``nest`` was given under the name ``prefix``."""
    start = f"{prefix}."
    return {name.removeprefix(start): values for name, values in tensors.items() if name.startswith(start)}
