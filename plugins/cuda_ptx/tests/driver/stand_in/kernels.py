"""The stand-in's modules and launches. All that it knows of a kernel comes from the PTX text."""

import re
from dataclasses import dataclass

import coopmat as cm
from coopmat.sdk import Region
from coopmat_cuda_ptx.emulator import load_ptx

from .machine import CHIPS, Refusal, require

_NEWEST_PTX = (9, 0)


class Module:
    def __init__(self, context, text):
        self.context, self.text, self.loaded = context, text, True
        version = re.search(r"^\.version (\d+)\.(\d+)$", text, re.M)
        target = re.search(r"^\.target sm_(\d+)(a?)$", text, re.M)
        if not (version and target):
            raise Refusal("INVALID_PTX", "ptxas fatal: missing .version or .target directive")
        if tuple(map(int, version.groups())) > _NEWEST_PTX:
            raise Refusal("UNSUPPORTED_PTX_VERSION", f"ptxas fatal: unsupported {version[0]}")
        chip = CHIPS[context.index]
        wanted, number = int(target[1]), chip.major * 10 + chip.minor
        if wanted > number or (target[2] and wanted != number):
            raise Refusal("INVALID_PTX", f"ptxas fatal: {target[0]} cannot run on sm_{number}")
        self.entries = load_ptx(text)


class Function:
    def __init__(self, module, name):
        require(name in module.entries, "NOT_FOUND")
        self.module, self.context, self.entry = module, module.context, module.entries[name]
        self.shared_limit = None
        threads = re.search(r"^\.reqntid (\d+)", module.text, re.M)
        self.threads = threads and int(threads[1])
        registers = re.search(r"^\.maxnreg (\d+)", module.text, re.M)
        self.registers = int(registers[1]) if registers else 128


@dataclass(eq=False)
class Launch:
    function: Function
    grid: tuple
    threads: int
    shared_bytes: int
    stream: int
    values: list  # the bytes of each parameter
    cluster: tuple = (1, 1, 1)

    def run(self):
        """It sees the memory that its context has now, not what it had at the launch."""
        function, entry = self.function, self.function.entry
        require(function.module.loaded, "ILLEGAL_INSTRUCTION")
        memory = [Region(f"{at:#x}", data, at) for at, data in function.context.memory.items()]
        try:
            sizes = self.grid, [self.threads], self.shared_bytes
            entry.launch(entry.pack(self.values), *sizes, memory, cluster=self.cluster)
        except cm.SimulationError as error:
            raise Refusal("ASSERT" if "assert" in error.cause else "ILLEGAL_ADDRESS") from error
