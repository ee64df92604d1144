"""The suite's options, and the run that pytest drives."""

from __future__ import annotations

import shlex
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from coopmat_conformance import TIMEOUT, page
from coopmat_conformance.results import Report, Result
from coopmat_conformance.workers import Pool, WorkerError

RUN = "coopmat_conformance_run"  # the name under which pytest knows the `Run`
_CASES_FOR_A_JOB = 32  # neighbours share kernels, so one worker takes them in a row
_WEEK = 7 * 24 * 3600  # the system's timers overflow at a few weeks


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("coopmat conformance").addoption
    add("--device", help="the device to check (default: coopmat's own)")
    add("--target", help="check only that every kernel compiles for this target")
    add("--level", choices=["quick", "full"], default="quick")
    add("--json", dest="conform_json", type=Path, metavar="FILE", help="write the results")
    # pytest-html has --html, and pytest-timeout has --timeout.
    add("--page", type=Path, metavar="FILE", help="write the results as one HTML page")
    add("--jobs", type=int, default=1, help="how many cases run at once")
    add("--case-timeout", type=float, default=TIMEOUT, help="seconds after which a case has hung")


def pytest_configure(config: pytest.Config) -> None:
    options = config.option
    if options.device and options.target:
        raise pytest.UsageError("give --device or --target, not both")
    if options.jobs < 1 or not options.case_timeout > 0:
        raise pytest.UsageError("the number of jobs and the timeout must be positive")
    if options.case_timeout > _WEEK:
        raise pytest.UsageError("the timeout is at most a week")
    if getattr(options, "numprocesses", None):
        raise pytest.UsageError("use --jobs in place of -n: the suite has its own workers")
    for file in filter(None, (options.conform_json, options.page)):
        if file.is_dir() or not file.parent.is_dir():
            raise pytest.UsageError(
                f"cannot write {file}: it must be a file in a folder that exists"
            )
    if not options.help:
        config.pluginmanager.register(Run(config), RUN)


class Run:
    def __init__(self, config: pytest.Config) -> None:
        self._options, self._start = config.option, time.monotonic()
        self._pool = Pool(self._options.device, self._options.target, self._options.case_timeout)
        config.add_cleanup(self._pool.close)
        try:
            self.subject, listed = self._pool.open()
        except WorkerError as error:
            raise pytest.UsageError(str(error)) from None
        self._rows = {
            id: row for id, quick, row in listed if quick or self._options.level == "full"
        }
        self._threads = ThreadPoolExecutor(self._options.jobs)
        self._coming: dict[str, Future[Result]] = {}
        self._stopped = False
        self.results: dict[str, Result] = {}  # of every selected case, in order
        self.report: Report | None = None

    def pytest_report_header(self) -> str:
        subject = self.subject
        return f"{subject.device or subject.target}: {subject.description} ({subject.evidence})"

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "run_case" in metafunc.fixturenames:
            metafunc.parametrize("case", list(self._rows))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for name in filter(None, map(case_of, session.items)):
            message = "the run stopped before it"
            self._record(Result(id=name, outcome="not_run", message=message))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        if self._options.jobs > 1 and not self._options.collectonly:
            names = list(self.results)
            self._coming = {name: Future() for name in names}
            size = max(min(_CASES_FOR_A_JOB, len(names) // self._options.jobs), 1)
            for first in range(0, len(names), size):
                self._threads.submit(self._run_ahead, names[first : first + size])

    def _run_ahead(self, names: list[str]) -> None:
        for name in names:
            try:
                if not self._stopped:
                    self._coming[name].set_result(self._pool.run(name))
            except Exception as error:
                self._coming[name].set_exception(error)

    @pytest.fixture
    def run_case(self) -> Callable[[str], Result]:
        return lambda name: self._record(
            self._coming[name].result() if self._coming else self._pool.run(name)
        )

    def _record(self, result: Result) -> Result:
        result.row = self._rows[result.id]
        if result.outcome == "failed":
            device, level = self.subject.device, self._options.level
            subject = ["--device", device] if device else ["--target", self.subject.target]
            words = ["coopmat", "conform", *subject, "--level", level, "-k", f"[{result.id}]"]
            result.rerun = shlex.join(words)
        self.results[result.id] = result
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.skipped and (name := case_of(item)):
            report.conformance_outcome = self.results[name].outcome
        return report

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        """Keeps the two outcomes that pytest would both count as skipped apart."""
        outcome = getattr(report, "conformance_outcome", None)
        return (outcome, outcome[0], outcome.upper()) if outcome else None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._stopped = True
        self._pool.halt()
        self._threads.shutdown(cancel_futures=True)
        if self._options.collectonly or session.exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        self.report = report = Report(
            **dict(self.subject),
            level=self._options.level,
            selection=self._options.keyword,
            seconds=round(time.monotonic() - self._start, 2),
            cases=list(self.results.values()),
        )
        if file := self._options.conform_json:
            file.write_text(report.model_dump_json(indent=1) + "\n", "utf-8")
        if file := self._options.page:
            file.write_text(page.render(report), "utf-8")
        if not report.conforms and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.report:
            terminalreporter.write_line(self.report.summary())


def case_of(item: pytest.Item) -> str | None:
    """The id of the case that a test runs, if it is one of ours."""
    if isinstance(item, pytest.Function) and "run_case" in item.fixturenames:
        return str(item.callspec.params["case"])
    return None
