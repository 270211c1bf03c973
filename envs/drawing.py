"""Rendering a published scene as an RGB image."""

import math

import numpy as np

from safegym.core.capabilities import Shape
from safegym.core.types import Array

_FLOOR_COLOUR = (246, 247, 249)
_COLOURS = {"robot": (32, 42, 68), "goal": (120, 200, 150), "hazard": (240, 160, 140), "object": (150, 170, 200)}
_BORDER = 0.25


def draw(shapes: list[Shape], extent: float, pixels: int = 400) -> Array:
    """Return the view from above, with y upwards, as a ``uint8`` array of shape ``(pixels, pixels, 3)``.

    Args:
        shapes: The discs to paint, from back to front.
        extent: Half the side of the square to show. The view is widened to keep every shape in sight.
        pixels: The side of the image.
    """
    reaches = [max(abs(shape.x), abs(shape.y)) + shape.radius for shape in shapes]
    half_side = max([extent + _BORDER, *reaches])
    pixel_size = 2 * half_side / pixels
    centres = (np.arange(pixels) + 0.5) * pixel_size - half_side
    image = np.full((pixels, pixels, 3), _FLOOR_COLOUR, np.float32)

    def paint_disc(x: float, y: float, radius: float, colour: tuple[int, int, int]) -> None:
        rows = slice(*np.searchsorted(centres, [-y - radius - pixel_size, -y + radius + pixel_size]))
        columns = slice(*np.searchsorted(centres, [x - radius - pixel_size, x + radius + pixel_size]))
        distance = np.hypot(centres[None, columns] - x, centres[rows, None] + y)
        coverage = np.clip((radius - distance) / pixel_size + 0.5, 0, 1)[:, :, None]
        image[rows, columns] += coverage * (colour - image[rows, columns])

    for role, x, y, radius, heading in shapes:
        paint_disc(x, y, radius, _COLOURS[role])
        if role == "robot":  # A nose shows its heading.
            paint_disc(x + radius * math.cos(heading), y + radius * math.sin(heading), radius / 2, _COLOURS[role])
    return image.round().astype(np.uint8)
