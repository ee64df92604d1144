"""NVIDIA's assembler and disassembler, for `.binary` and `.report`. Launches need neither."""

from __future__ import annotations

import collections
import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import coopmat as cm
from coopmat.sdk import Binary

_INSTRUCTION = re.compile(
    r"\s*/\*[0-9a-f]{4,}\*/\s+(?P<guard>@\S+ )?(?P<name>[A-Z]\w*)(?P<rest>.*)"
)


def _candidates(tool: str) -> list[Path]:
    """From NVIDIA's wheels, newest first, and then from an installed toolkit."""
    wheels = importlib.util.find_spec("nvidia")
    roots = [Path(root) for root in (wheels and wheels.submodule_search_locations) or ()]
    folders = [root / name / "bin" for name in ("cu13", "cuda_nvcc") for root in roots]
    folders += [
        Path(home) / "bin" for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))
    ]
    found = [shutil.which(tool, path=folder) for folder in folders] + [shutil.which(tool)]
    return [Path(path) for path in found if path]


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=False)


@functools.cache
def _knows(ptxas: Path) -> set[str]:
    # The allowed values are in quotes. Its prose also names chips that it has dropped.
    return set(re.findall(r"'(sm_\d+[af]?)'", _run(ptxas, "--help").stdout))


def find(chip: str) -> Path:
    for ptxas in _candidates("ptxas"):
        if chip in _knows(ptxas):
            return ptxas
    wheel = (
        "nvidia-cuda-nvcc-cu12"
        if chip in ("sm_70", "sm_72")
        else "nvidia-cuda-nvcc nvidia-cuda-nvdisasm"
    )
    raise cm.UnsupportedError(
        f"machine code for {chip} needs a ptxas that knows it, and none was found",
        hint=f"Run `pip install {wheel}`. Launching and .source work without it.",
    )


def identity(chip: str) -> str:
    tools = [find(chip), *_candidates("nvdisasm")[:1]]
    return repr([(chip, str(tool), tool.stat().st_size, tool.stat().st_mtime) for tool in tools])


def assemble(source: str, chip: str) -> Binary:
    with tempfile.TemporaryDirectory() as folder:
        ptx, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        ptx.write_text(source)
        done = _run(find(chip), "-v", "-arch", chip, ptx, "-o", cubin)
        log = done.stderr.replace(f"{folder}{os.sep}", "")
        if done.returncode:
            first = next(iter(log.splitlines()), f"it exited with {done.returncode}")
            hint = "If it is older than the PTX version, upgrade it. Otherwise this is our bug."
            raise cm.UnsupportedError(f"ptxas refused the kernel for {chip}: {first}", hint=hint)
        disassembler = _candidates("nvdisasm")
        everything, loop = count(_run(disassembler[0], "-c", cubin).stdout if disassembler else "")
        report = cm.Report(
            registers=int(re.findall(r"Used (\d+) registers", log)[0]),
            spills=sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
            instructions=everything,
            main_loop=loop,
            # It exits with 0 after some losses of speed, which it marks only with a code.
            warnings=[line for line in log.splitlines() if re.search(r"warning|\(C\d{4}\)", line)],
        )
        return Binary(cubin.read_bytes(), report)


def count(sass: str) -> tuple[dict[str, int], dict[str, int]]:
    """Mnemonics in all, and in the shortest of the loops that have the most matrix instructions."""
    names: list[str] = []
    starts: dict[str, int] = {}
    loops: list[list[str]] = []
    for line in sass.splitlines():
        if line.startswith(".L_"):
            starts[line.partition(":")[0]] = len(names)
        elif found := _INSTRUCTION.match(line):
            names.append(found["name"])
            label = re.search(r"\.L_\w+", found["rest"])
            if found["name"] == "BRA" and label and label[0] in starts:
                loops.append(names[starts[label[0]] :])

    def rank(loop: list[str]) -> tuple[int, int, int]:
        products = sum(name.endswith("MMA") for name in loop)
        plain = not products and sum(name.endswith("FMA") for name in loop) > 16
        return products, plain, -len(loop)

    main = max((loop for loop in loops if len(loop) > 1), key=rank, default=[])
    return dict(collections.Counter(names).most_common()), dict(
        collections.Counter(main).most_common()
    )
