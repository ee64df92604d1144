"""Writes the generated pages of the manual. `make docs` runs it."""

from pathlib import Path

import api_reference
import support_tables

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGES = {"api.md": api_reference.page, "support.md": support_tables.page}


def text(name: str) -> str:
    return "\n\n".join(PAGES[name]()) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(text(name), "utf-8")
