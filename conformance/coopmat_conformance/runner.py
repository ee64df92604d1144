"""Runs cases in this process. Only a worker does, since a device may crash or hang."""

from __future__ import annotations

import importlib.metadata
import platform
import time
import traceback

import numpy as np

import coopmat as cm
from coopmat_conformance import cases
from coopmat_conformance.case import Case, Unsupported, Wrong
from coopmat_conformance.results import Result, Row, Subject
from coopmat_conformance.rig import Rig

_FRAMES_SHOWN = 6


@cm.kernel
def _nothing() -> None:
    pass


class Runner:
    def __init__(self, device: str | None, target: str | None) -> None:
        self.device = None if target else cm.device(device)
        self.target = self.device.target if self.device else cm.target(target or "")
        self.cases = {case.id: case for case in cases.of(self.target)}
        self.spoiled = False  # a driver's error may outlast the launch that caused it
        self._obstacle = ""
        self.evidence = self.device.evidence if self.device else self._assembler_evidence()

    def _assembler_evidence(self) -> str:
        compiled = _nothing.compile(target=self.target)
        try:
            _ = compiled.report
        except cm.UnsupportedError as error:  # it has an assembler, which is not installed
            self._obstacle = str(error)
            return "none"
        try:
            _ = compiled.binary
        except cm.UnsupportedError:
            return "emitted"
        return "compiled"

    def subject(self) -> Subject:
        plugins = importlib.metadata.entry_points(group="coopmat")
        names = ["coopmat", "coopmat-conformance", "numpy", "ml_dtypes"]
        versions = {name: importlib.metadata.version(name) for name in names}
        versions |= {entry.dist.name: entry.dist.version for entry in plugins if entry.dist}
        return Subject(
            device=self.device.name if self.device else None,
            target=self.target.name,
            description=(self.device or self.target).description,
            evidence=self.evidence,
            versions=versions | {"python": platform.python_version()},
            rows=[
                Row(instruction=spec.instruction, summary=str(spec), native=spec.native)
                for spec in self.target.mma
            ],
        )

    def run(self, name: str) -> Result:
        case, start = self.cases[name], time.perf_counter()
        if self._obstacle:
            return Result(id=name, outcome="not_run", message=self._obstacle)
        result = Result(id=name, outcome="failed")
        try:
            self._check(case)
            result.outcome = "passed"
        except Unsupported as reason:
            result.outcome, result.message = "unsupported", str(reason)
        except Wrong as wrong:
            result.message, result.difference = str(wrong), wrong.difference
        except cm.CoopmatError as error:
            result.message = f"{type(error).__name__}: {error}"
            self.spoiled |= isinstance(error, cm.DeviceError)
        except Exception:
            result.message = traceback.format_exc(-_FRAMES_SHOWN).rstrip()
        result.seconds = round(time.perf_counter() - start, 4)
        return result

    def _check(self, case: Case) -> None:
        rig = Rig(self.target, self.device, case.id)
        try:
            with np.errstate(all="ignore"):
                case.check(rig, *case.arguments)
        finally:
            self.spoiled |= rig.spoiled
        if not (rig.comparisons if self.device else rig.launches):
            raise Wrong("the case checked nothing")
