"""Users' names as PTX identifiers."""

import re

from coopmat import ir


def identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", name)[:48]


def entry_name(kernel: ir.Kernel) -> str:
    # The prefix keeps it apart from PTX's own words and from the driver's functions.
    return f"cm_{identifier(kernel.name)}"
