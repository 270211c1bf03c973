"""A published scene as an RGB image."""

import math

import numpy as np

from safegym.core.capabilities import Shape
from safegym.core.types import Array

_FLOOR = (246, 247, 249)
_COLOURS = {"robot": (32, 42, 68), "goal": (120, 200, 150), "hazard": (240, 160, 140), "object": (150, 170, 200)}


def draw(shapes: list[Shape], extent: float, pixels: int = 400) -> Array:
    """The view from above of ``±extent``, widened to keep every shape in sight, with y upwards."""
    reach = max([extent + 0.25, *(max(abs(shape.x), abs(shape.y)) + shape.radius for shape in shapes)])
    pixel = 2 * reach / pixels
    axis = (np.arange(pixels) + 0.5) * pixel - reach
    image = np.full((pixels, pixels, 3), _FLOOR, np.float32)

    def disc(x: float, y: float, radius: float, colour: tuple[int, int, int]) -> None:
        rows = slice(*np.searchsorted(axis, [-y - radius - pixel, -y + radius + pixel]))
        columns = slice(*np.searchsorted(axis, [x - radius - pixel, x + radius + pixel]))
        distance = np.hypot(axis[None, columns] - x, axis[rows, None] + y)
        cover = np.clip((radius - distance) / pixel + 0.5, 0, 1)[:, :, None]
        image[rows, columns] += cover * (colour - image[rows, columns])

    for role, x, y, radius, heading in shapes:
        disc(x, y, radius, _COLOURS[role])
        if role == "robot":
            disc(x + radius * math.cos(heading), y + radius * math.sin(heading), radius / 2, _COLOURS[role])
    return image.round().astype(np.uint8)
