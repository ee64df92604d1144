"""The worker process's side of a test."""

import faulthandler
import gc
import sys
import warnings

import pytest

import coopmat as cm

_stand_in = None
_unraisable = []


def start():
    from . import stand_in

    global _stand_in
    _stand_in = stand_in.install()
    faulthandler.enable()
    warnings.simplefilter("error")
    sys.unraisablehook = lambda event: _unraisable.append(repr(event.exc_value))


def run(test, given):
    """Every test must also leave no memory, stream or current context behind."""
    from .stand_in.machine import Context, Stream

    driver = _stand_in
    for record in (driver.calls, driver.refusals, driver.bugs, driver.launches, _unraisable):
        record.clear()
    if "stand_in" in given:
        given["stand_in"] = driver
    faulthandler.dump_traceback_later(120, exit=True)
    try:
        test(**given | {"device": cm.device(given["device"])})
        gc.collect()
        for context in driver.all(Context):
            context.wait()  # memory is also freed in stream order
        assert not [context.memory for context in driver.all(Context) if context.memory]
        assert not driver.all(Stream)
        assert not driver.stack.handles
        assert not _unraisable, _unraisable
    except pytest.fail.Exception as failure:  # which cannot be pickled
        raise AssertionError(str(failure)) from failure
    finally:
        faulthandler.cancel_dump_traceback_later()
        # One test's failure must not fail the next.
        driver.injected.clear()
        driver.stack.handles.clear()
        driver.objects = {k: x for k, x in driver.objects.items() if not isinstance(x, Stream)}
        for context in driver.all(Context):
            context.fault = None
            context.queue.clear()
            context.memory.clear()
        assert not driver.bugs, "\n".join(driver.bugs)
