"""What `coopmat conform` prints: a progress bar, each failure as it comes, and the counts."""

from __future__ import annotations

import collections
import sys

import pytest
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from coopmat_conformance.pytest_plugin import RUN, Run, case_of

_FAILURES_IN_FULL = 20


class Display:
    def __init__(self) -> None:
        self._failures = 0
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        self._bar = Progress(
            *columns,
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True, soft_wrap=True),
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not sys.stderr.isatty(),
        )

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._run: Run = session.config.pluginmanager.getplugin(RUN)
        self._task = self._bar.add_task("", total=len(session.items))
        self._bar.start()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        result = self._run.results[case_of(item) or ""]
        if result.outcome == "failed":
            self._failures += 1
            detail = f"\n{result.explanation()}\n" * (self._failures <= _FAILURES_IN_FULL)
            print(f"FAILED {result.id}{detail}", flush=True)
        family = result.id.partition("/")[0]
        self._bar.update(self._task, advance=1, description=f"{self._failures} failed; {family}")

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        run: Run | None = config.pluginmanager.getplugin(RUN)
        if run and run.report and hasattr(self, "_task"):
            left = [x for x in run.report.cases if x.outcome in ("unsupported", "not_run")]
            for (outcome, why), count in collections.Counter(
                (x.outcome, x.message) for x in left
            ).items():
                print(f"{count} {outcome.replace('_', ' ')}: {why}")
            if not run.report.cases:
                print("No case matches at this level.")
            print(f"{run.report.summary()}, in {run.report.seconds:.0f} s")
