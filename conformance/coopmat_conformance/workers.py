"""Runs cases in other processes, so that a crash or a hang costs one case."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import queue
import signal
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from coopmat_conformance.results import Result, Subject

Listed = tuple[str, bool, str | None]  # a case's id, whether it is quick, and its row

_TO_OPEN = 60  # seconds at least, since a driver may take longer to start than a case to run
_GRACE = 2  # seconds in which a worker that hangs writes its own traceback
_MOST_OUTPUT = 2000  # bytes


class WorkerError(Exception):
    """A worker could not open the device, or has died."""


def _serve(pipe: Connection, log: str, device: str | None, target: str | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    with Path(log).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable(2, all_threads=False)
    from coopmat import CoopmatError
    from coopmat_conformance.runner import Runner

    try:
        runner = Runner(device, target)
    except CoopmatError as error:
        pipe.send(WorkerError(str(error)))
        return
    pipe.send((runner.subject(), [(c.id, c.quick, c.row) for c in runner.cases.values()]))
    while True:
        name, seconds = pipe.recv()
        faulthandler.dump_traceback_later(seconds, file=2, exit=True)  # also ends an orphan
        result = runner.run(name)
        faulthandler.cancel_dump_traceback_later()
        pipe.send((result, runner.spoiled))


class _Worker:
    def __init__(self, log: Path, device: str | None, target: str | None) -> None:
        context, self._log = multiprocessing.get_context("spawn"), log
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, str(log), device, target))
        self.process.start()
        theirs.close()

    def ask(self, request: Any, seconds: float) -> Any:
        start = time.monotonic()
        try:
            if request:
                self._pipe.send(request)
            answer = self._pipe.recv() if self._pipe.poll(seconds + _GRACE) else None
        except (EOFError, OSError):
            answer = None
            self.process.join(_GRACE)
        if isinstance(answer, tuple):
            return answer
        self.stop()
        if answer:
            raise answer
        code = self.process.exitcode or 0
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        late = time.monotonic() - start >= seconds
        cause = f"it hung: no answer in {seconds:g} s" if late else f"it crashed: {how}"
        raise WorkerError(cause if request else f"{cause}\n{self.output()}")

    def output(self) -> str:
        """The beginning of what it has printed since this was last asked."""
        with self._log.open("rb+") as file:
            printed = file.read(_MOST_OUTPUT)
            file.truncate(0)
        return printed.decode(errors="replace")

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


class Pool:
    """Any number of threads may call `run`. Each gets a worker to itself."""

    def __init__(self, device: str | None, target: str | None, timeout: float) -> None:
        self._names, self._timeout = (device, target), timeout
        self._logs = tempfile.TemporaryDirectory(prefix="coopmat-conform-")
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._living: set[_Worker] = set()
        self._closed = False

    def open(self) -> tuple[Subject, list[Listed]]:
        worker, (subject, listed) = self._start()
        self._idle.put(worker)
        return subject, listed

    def _start(self) -> tuple[_Worker, Any]:
        handle, log = tempfile.mkstemp(dir=self._logs.name)
        os.close(handle)
        worker = _Worker(Path(log), *self._names)
        self._living.add(worker)
        if self._closed:
            worker.stop()
        return worker, self._ask(worker, None, max(self._timeout, _TO_OPEN))

    def _ask(self, worker: _Worker, request: Any, seconds: float) -> Any:
        try:
            return worker.ask(request, seconds)
        except WorkerError:
            self._retire(worker)
            raise

    def _retire(self, worker: _Worker) -> None:
        worker.stop()
        self._living.discard(worker)  # which closes its pipes

    def run(self, name: str) -> Result:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            try:
                worker = self._start()[0]
            except WorkerError as error:
                return Result(id=name, outcome="not_run", message=f"no worker starts: {error}")
        try:
            answer: tuple[Result, bool] = self._ask(worker, (name, self._timeout), self._timeout)
        except WorkerError as error:
            return Result(id=name, outcome="failed", message=str(error), output=worker.output())
        result, spoiled = answer
        result.output = worker.output()
        if spoiled:
            self._retire(worker)
        else:
            self._idle.put(worker)
        return result

    def halt(self) -> None:
        """Ends every worker, and so every `run` that is waiting for one."""
        self._closed = True
        for worker in list(self._living):
            worker.process.kill()

    def close(self) -> None:
        self.halt()
        for worker in list(self._living):
            self._retire(worker)
        self._logs.cleanup()
