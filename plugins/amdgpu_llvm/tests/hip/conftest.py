"""Runs each test that takes `runtime` in a worker process, whose libamdhip64.so is the stand-in."""

import inspect
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from . import worker


@pytest.fixture(scope="package")
def runtime(pytestconfig, tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the stand-in runtime needs Linux")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(pytestconfig.rootpath)  # where the tests' module names start
            patch.setenv("COOPMAT_CACHE_DIR", str(tmp_path_factory.mktemp("unlinked")))
            pool.submit(worker.start).result()
        yield pool


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.obj).parameters
    if "runtime" not in names:
        return None
    given = {name: pyfuncitem.funcargs[name] for name in names}
    given.pop("runtime").submit(worker.run, pyfuncitem.obj, given).result()
    return True
