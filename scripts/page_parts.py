"""The little Markdown that the generated pages need."""

import re
from collections.abc import Iterable, Sequence


def anchor(title: str) -> str:
    """The link to a heading, as GitHub makes it."""
    return "#" + re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        texts = (" ".join(str(cell).split()).replace("|", r"\|") for cell in cells)
        return f"| {' | '.join(texts)} |"

    return "\n".join([line(heads), "|---" * len(heads) + "|", *map(line, rows)])
