"""Draws each case's ratio to its best peer, from the JSON of runs and sweeps.

python -m benchmarks.plot all.json one.json sweep.json > docs/performance.svg
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

_WIDTH, _LEFT, _RIGHT, _TOP, _LINE = 760, 230, 700, 74, 16
_LOWEST, _HIGHEST, _FLOOR = 0.25, 16, 0.6
_COLOURS = ("#0072b2", "#d55e00", "#009e73")  # for each number of threads
_GOLDEN = 0.618  # spreads the dots of a group evenly over its height

Dot = tuple[float, int, str]  # a ratio, its threads, and the case


def _x(ratio: float) -> float:
    share = math.log(min(max(ratio, _LOWEST), _HIGHEST) / _LOWEST, _HIGHEST / _LOWEST)
    return _LEFT + share * (_RIGHT - _LEFT)


def _sections(runs: Sequence[dict[str, Any]]) -> dict[str, dict[str, list[Dot]]]:
    """A line for each fixed case, and one for each group of a sweep."""
    fixed: dict[str, list[Dot]] = {}
    drawn: dict[str, list[Dot]] = {}
    for run in runs:
        for row in (row for row in run["cases"] if row["ratio"]):
            lines, name = (drawn, row["group"]) if "group" in row else (fixed, row["case"])
            lines.setdefault(name, []).append((row["ratio"], run.get("threads", 0), row["case"]))
    count = len({case for dots in drawn.values() for _, _, case in dots})
    return {"Fixed cases": fixed, f"{count} random cases": dict(sorted(drawn.items()))}


def svg(runs: Sequence[dict[str, Any]]) -> str:
    root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")

    def add(tag: str, text: str | None = None, to: Any = root, **more: Any) -> Any:
        given = {
            k.replace("_", "-"): f"{x:.1f}" if type(x) is float else str(x) for k, x in more.items()
        }
        element = ElementTree.SubElement(to, tag, given)
        element.text, element.tail = text, "\n"
        return element

    add("rect", width="100%", height="100%", fill="white")
    grid = add("g", stroke="#ddd")
    add("text", "Speed of coopmat over that of the best peer", x=10, y=22, font_size=15)
    add("text", f"Dots past {_HIGHEST}x or under {_LOWEST}x are drawn at the edge.", x=10, y=40)
    threads = sorted({run.get("threads", 0) for run in runs})
    colours = {count: _COLOURS[i % len(_COLOURS)] for i, count in enumerate(threads)}
    for i, count in enumerate(filter(None, threads)):
        add("circle", cx=480 + 90 * i, cy=18, r=4, fill=colours[count])
        add("text", f"{count} thread{'s' * (count > 1)}", x=489 + 90 * i, y=22)
    add("text", "lowest", x=_WIDTH - 8, y=_TOP - 8, text_anchor="end")

    y = float(_TOP)
    for title, lines in _sections(runs).items():
        if lines:
            add("text", title, x=10, y=y + 16, font_weight="bold")
            y += 22
        for name, dots in lines.items():
            is_cloud = len(dots) > len(runs)
            height = _LINE * (1.5 if is_cloud else 1.0)
            middle = y + height / 2
            add("line", to=grid, x1=_LEFT, x2=_RIGHT, y1=middle, y2=middle, stroke="#f2f2f2")
            add("text", name, x=_LEFT - 10, y=middle + 4, text_anchor="end")
            add("text", f"{min(dots)[0]:.2f}", x=_WIDTH - 8, y=middle + 4, text_anchor="end")
            for i, (ratio, count, case) in enumerate(dots):
                at = middle + is_cloud * (i * _GOLDEN % 1 - 0.5) * (height - 9)
                look = {"r": 2.5 if is_cloud else 4, "fill": colours[count], "fill_opacity": 0.7}
                add(
                    "title",
                    f"{case}: {ratio:.2f}",
                    add("circle", None, root, cx=_x(ratio), cy=at, **look),
                )
            y += height

    for ratio in (_LOWEST, _FLOOR, 1, 2, 4, 8, _HIGHEST):
        line = add("line", to=grid, x1=_x(ratio), x2=_x(ratio), y1=_TOP, y2=y + 4)
        if ratio in (_FLOOR, 1):
            line.attrib |= {"stroke": "#555", "stroke-dasharray": "none" if ratio == 1 else "3 3"}
        for at in (_TOP - 8, y + 18):
            add("text", f"{ratio}x", x=_x(ratio), y=at, text_anchor="middle")
    root.attrib |= {"width": str(_WIDTH), "height": str(round(y + 28)), "fill": "#222"}
    root.attrib |= {"font-family": "sans-serif", "font-size": "11"}
    return ElementTree.tostring(root, "unicode")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.plot", description="Prints an SVG.")
    parser.add_argument("runs", nargs="+", type=Path, help="from `python -m benchmarks --json`")
    try:
        print(svg([json.loads(path.read_text()) for path in parser.parse_args().runs]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"these are not the JSON of runs on a device: {error!r}")


if __name__ == "__main__":
    main()
