"""What SPIR-V and WGSL share: a kernel as scalars and words, and how it is launched."""

import re


def identifier(name: str, number: int) -> str:
    """A user's name, made unique and safe for source text."""
    words = re.findall("[A-Za-z][A-Za-z0-9]*", name[:40]) or ["v"]
    return "_".join([*words, str(number)])
