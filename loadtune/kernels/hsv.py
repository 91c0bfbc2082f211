"""The step from hue to colour that Pillow and torchvision share."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loadtune.kernels.code import Value


def rgb_in_sector(
    sector: Value, top: Value, bottom: Value, falling: Value, rising: Value
) -> list[Value]:
    """Assigns levels to red, green and blue, by the sixth of the colour wheel that a hue is in.

    The sectors are numbered 0 to 5, and sector 6 is sector 0.
    """

    def pick(*levels: Value) -> Value:
        picked = levels[0]
        for index in range(1, 6):
            picked = sector.equals(index).choose(levels[index], picked)
        return picked

    return [
        pick(top, falling, bottom, bottom, rising, top),
        pick(rising, top, top, falling, bottom, bottom),
        pick(bottom, bottom, rising, top, top, falling),
    ]
