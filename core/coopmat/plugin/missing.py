"""What to install for a name that nothing here answers to."""

import importlib.metadata
import json
import re
import shlex
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit


class Sibling(NamedTuple):
    """Another distribution of this repository."""

    distribution: str
    folder: str
    names: str  # a pattern for its targets, devices and commands
    dlpack_types: tuple[int, ...] = ()


_SIBLINGS = [
    Sibling("coopmat-cpu-llvm", "plugins/cpu_llvm", r"(cpu|host)\b"),
    Sibling("coopmat-cuda-ptx", "plugins/cuda_ptx", r"(py)?cuda\b|(emu:)?sm_", (2, 13)),
    Sibling("coopmat-amdgpu-llvm", "plugins/amdgpu_llvm", r"hip\b|(emu:)?gfx", (10,)),
    Sibling("coopmat-wgsl-spirv", "plugins/wgsl_spirv", r"(vulkan|webgpu|spirv|wgsl)\b"),
    Sibling("coopmat-conformance", "conformance", r"conform$"),
]


def what_to_install(wanted: str | int) -> str | None:
    """For a name or DLPack's type of device. None unless an absent distribution of ours has it."""
    for sibling in _SIBLINGS:
        has_it = wanted in sibling.dlpack_types or re.match(sibling.names, str(wanted))
        if has_it and not any(importlib.metadata.distributions(name=sibling.distribution)):
            return f"That needs {sibling.distribution}. {_instruction(sibling)}"
    return None


def _instruction(sibling: Sibling) -> str:
    """These names are on no index, so it points to where core came from, and names core too."""
    from urllib.request import url2pathname  # slow to import

    records = (
        x.read_text("direct_url.json") for x in importlib.metadata.distributions(name="coopmat")
    )
    origin = json.loads(next(records, None) or "{}")
    url, sources = origin.get("url", ""), []
    if control := origin.get("vcs_info"):
        core = f"{control['vcs']}+{url}@{control['commit_id']}"
        sources = [core, f"{core}#subdirectory={sibling.folder}"]
    elif url.startswith("file:"):
        path = Path(url2pathname(urlsplit(url).path))
        beside = path.with_name(
            path.name.replace("coopmat", sibling.distribution.replace("-", "_"))
        )
        other = path / sibling.folder if "dir_info" in origin else beside
        sources = [str(path), str(other)] if other.exists() and other != path else []
        if sources and origin.get("dir_info", {}).get("editable"):
            sources = ["-e", sources[0], "-e", sources[1]]
    if sources:
        return f"Run: pip install {shlex.join(sources)}"
    return f"In a checkout of coopmat, run: pip install . ./{sibling.folder}"
