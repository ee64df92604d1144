"""Runs each test that takes `device` in a worker process, whose libcuda.so.1 is the stand-in.

Such a test may also take `stand_in` and parameters, but no other fixture.
"""

import importlib.util
import inspect
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import pytest

from . import worker


class Remote(NamedTuple):
    name: str
    process: ProcessPoolExecutor


@pytest.fixture(scope="package")
def process(pytestconfig):
    if sys.platform != "linux":
        pytest.skip("the stand-in driver needs Linux")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(pytestconfig.rootpath)  # where the tests' module names start
            pool.submit(worker.start).result()
        yield pool


@pytest.fixture(params=["cuda:0", "pycuda:0"])
def device(request, process, need):
    if request.param.startswith("pycuda"):
        need(importlib.util.find_spec("pycuda"), "PyCUDA")
    return Remote(request.param, process)


@pytest.fixture
def stand_in():
    """Only the worker has one."""


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    remote = pyfuncitem.funcargs.get("device")
    if not isinstance(remote, Remote):
        return None
    given = {
        name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters
    }
    remote.process.submit(worker.run, pyfuncitem.obj, given | {"device": remote.name}).result()
    return True
