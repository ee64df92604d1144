"""The worker process's side of a test."""

import functools
import gc

import pytest


@functools.cache
def _runtime():
    from . import stand_in

    return stand_in.install()


def start():
    _runtime()


def run(test, given):
    """Every test must also leave no memory behind, and the current GPU as it was."""
    runtime = _runtime()
    try:
        test(runtime=runtime, **given)
        gc.collect()
        assert not runtime.memory
        assert runtime.thread.current == 0
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(str(failure)) from failure
    finally:
        bugs = "\n".join(runtime.bugs)
        for record in (runtime.injected, runtime.queue, runtime.bugs):
            record.clear()
        assert not bugs, bugs
