"""Layouts and swizzles as grids of labelled, coloured cells, and those as SVG."""

from __future__ import annotations

import colorsys
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from coopmat.layout.linear import Layout
    from coopmat.layout.swizzle import Swizzle

_CHARACTER, _ROW, _MARGIN, _GAP = 6.7, 18, 26, 22  # in pixels
_WIDEST = 1200  # beyond which the next grid goes below


class Grid(NamedTuple):
    title: str
    cells: list[list[tuple[str, str]]]  # a label and a colour

    @property
    def label_length(self) -> int:
        return max(len(label) for row in self.cells for label, _ in row)


def _colour(hue: float, lightness: float = 0.8) -> str:
    red, green, blue = (round(255 * x) for x in colorsys.hls_to_rgb(hue % 1, lightness, 0.7))
    return f"#{red:02x}{green:02x}{blue:02x}"


def of_layout(layout: Layout, title: str = "") -> Grid:
    """Each cell as `lane:element`. Four neighbouring lanes have shades of one colour."""
    rows, cols = layout.shape
    cells = [[("", "")] * cols for _ in range(rows)]
    held = [(i, j, at) for i, lane in enumerate(layout.cells()) for j, at in enumerate(lane) if at]
    for lane, element, (row, col) in reversed(held):  # so that the first holder stays
        hue = lane // 4 * 3 / max(layout.lanes // 4, 8)
        cells[row][col] = f"{lane}:{element}", _colour(hue, 0.9 - lane % 4 * 0.07)
    copies = len(held) // (rows * cols)
    note = f", the first of {copies} copies" if copies > 1 else ""
    return Grid(f"{title or f'{rows}x{cols}'}, as lane:element{note}", cells)


def of_swizzle(swizzle: Swizzle, title: str = "", chunk: int | None = None) -> Grid:
    """Memory in lines of eight chunks. A label says where in its line a chunk would have been."""
    chunk = chunk or swizzle.chunk
    count = max(swizzle.period // chunk, 64)
    source = {swizzle(i * chunk) // chunk: i for i in range(count)}

    def cell(place: int) -> tuple[str, str]:
        line, column = divmod(source[place], 8)
        label = str(column) if line == place // 8 else f"{line}.{column}"
        return label.center(3), _colour(column * 3 / 8)

    lines = [[cell(first + i) for i in range(8)] for first in range(0, count, 8)]
    return Grid(title or f"chunks of {chunk} elements", lines)


def svg(grids: Sequence[Grid], heading: str = "") -> str:
    parts = [_text(8, 18, heading, 'font-size="13" font-weight="bold" text-anchor="start"')]
    left, top = 0, 26 if heading else 0
    right, bottom = round(8 * len(heading)) + 16, top
    for grid in grids:
        step = round(_CHARACTER * grid.label_length) + 6
        width = _MARGIN + max(step * len(grid.cells[0]), round(_CHARACTER * len(grid.title)))
        if left and left + width > _WIDEST:
            left, top = 0, bottom
        x, y = left + _MARGIN, top + 2 * _ROW + 2
        parts.append(_text(x, top + 16, grid.title, 'font-weight="bold" text-anchor="start"'))
        for col in range(len(grid.cells[0])):
            parts.append(_text(x + col * step + step // 2, y - 5, str(col), 'fill="#666"'))
        for row, cells in enumerate(grid.cells):
            line = y + row * _ROW
            parts.append(_text(x - 12, line + 13, str(row), 'fill="#666"'))
            for col, (label, colour) in enumerate(cells):
                size = f'width="{step - 1}" height="{_ROW - 1}" fill="{colour}"'
                parts.append(f'<rect x="{x + col * step}" y="{line}" {size}/>')
                parts.append(_text(x + col * step + step // 2, line + 13, label.strip()))
        right, bottom = max(right, left + width + 8), max(bottom, y + len(grid.cells) * _ROW + 8)
        left += width + _GAP
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{right}" height="{bottom}" '
        f'viewBox="0 0 {right} {bottom}" font-family="monospace" font-size="11" '
        f'text-anchor="middle"><rect width="{right}" height="{bottom}" fill="#fff"/>'
        f"{''.join(parts)}</svg>\n"
    )


def _text(x: int, y: int, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}"{style and " "}{style}>{escape(text)}</text>'
