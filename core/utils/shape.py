"""The shape of a patch. Operators and algorithms take patches flattened in (channels, height, width) order."""

from typing import NamedTuple

GRAY, COMPLEX, COLOR = 1, 2, 3  # channel counts


class Shape(NamedTuple):
    channels: int
    height: int
    width: int

    @property
    def pixel_count(self) -> int:
        return self.height * self.width

    @property
    def n(self) -> int:
        return self.channels * self.pixel_count

    @property
    def plane(self) -> "Shape":
        """The shape of a single channel."""
        return self._replace(channels=GRAY)

    def __str__(self) -> str:
        return f"{self.height}×{self.width}{['', ' complex', ' colour'][self.channels - 1]}"


Size = int | Shape  # an int is the size of a square grayscale patch


def to_shape(size: Size) -> Shape:
    return size if isinstance(size, Shape) else Shape(GRAY, size, size)
