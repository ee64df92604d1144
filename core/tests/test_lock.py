"""Threads, `fork` and Ctrl-C, while compiling and while running."""

import gc
import inspect
import itertools
import subprocess
import sys
import threading

import numpy as np
import pytest

import coopmat as cm

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np, coopmat as cm

def multiply(size, dtype, device="cpu"):
    a = np.ones((size, size), dtype)
    assert (cm.matmul(a, a, device=device) == size).all()

def in_a_child(work):
    if not (child := os.fork()):
        signal.alarm(60)  # so that a child that hangs does not outlive the test
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
"""


def run(script):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + script]
    return subprocess.check_output(command, text=True, timeout=120)


def test_a_child_forked_while_other_threads_compile_and_run_can_do_both(monkeypatch):
    monkeypatch.setenv("COOPMAT_CACHE_MB", "0")
    script = """
import gc
inside, done = threading.Event(), threading.Event()

@cm.kernel
def slow_to_trace(x, begun: cm.Const):
    begun()
    time.sleep(0.2)

def keep_running():
    while not done.is_set():
        multiply(200, np.float32)

def use():
    assert gc.isenabled()
    multiply(200, np.float32)
    other = threading.Thread(target=multiply, args=(9, np.float64))
    other.start()
    other.join()
    print("done")

def compile_twice():
    slow_to_trace.launch(np.zeros(1), inside.set, device="cpu")
    multiply(9, np.int32)

multiply(200, np.float32)
for work in (keep_running, compile_twice):
    threading.Thread(target=work).start()
try:
    assert inside.wait(60)
    in_a_child(use)
    in_a_child(use)
finally:
    done.set()
"""
    assert run(script).split() == ["done", "done"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vulkan:0", "webgpu:0"])
def test_a_driver_that_cannot_cross_a_fork_says_so(name, need, monkeypatch):
    # Mesa's own exit handler waits for the threads of this cache, which a child does not have.
    monkeypatch.setenv("MESA_SHADER_CACHE_DISABLE", "true")
    need(name in [device.name for device in cm.devices()], f"the device {name}")
    script = f"""
def use():
    try:
        multiply(16, np.float32, {name!r})
    except cm.DeviceError as error:
        print(error)

multiply(8, np.float32, {name!r})
in_a_child(use)
multiply(8, np.float32, {name!r})
"""
    assert "does not survive fork()" in run(script)


def test_threads_that_need_one_kernel_load_it_once(monkeypatch):
    device, loaded = cm.device("sim:generic"), []
    monkeypatch.setattr(device, "load", lambda x, load=device.load: loaded.append(x) or load(x))
    kernel, start = cm.kernel(add_one), threading.Barrier(4)
    arrays = np.zeros((4, 16), np.float32)
    kernel.compile(arrays[0], target="generic")

    def work(x):
        start.wait()
        kernel.launch(x, device=device)

    threads = [threading.Thread(target=work, args=(x,)) for x in arrays]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert (arrays == 1).all() and len(loaded) == 1


def add_one(x):
    if cm.thread_id() == 0:
        for i in range(len(x)):
            x[i] += 1


def interrupted(call, after):
    """Runs `call` as if Ctrl-C came at that call of a Python function. False if it ended first."""
    calls = itertools.count()

    def press(frame, event, _):
        # Python itself drops an exception in a finaliser, so those are left out.
        ours = frame.f_globals.get("__name__", "").startswith(("coopmat", "pathlib"))
        if ours and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(calls) == after:
            raise KeyboardInterrupt

    tracer = sys.gettrace()
    sys.settrace(press)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracer)
    return False


def test_ctrl_c_anywhere_in_a_first_launch_loses_nothing(device, tmp_path, monkeypatch):
    cm.kernel(add_one).launch(np.zeros(2, np.float32), device=device)
    for after in itertools.count(0, 149):
        monkeypatch.setenv("COOPMAT_CACHE_DIR", str(tmp_path / str(after)))
        kernel, x = cm.kernel(add_one), np.zeros(2, np.float32)
        if not interrupted(lambda: kernel.launch(x, device=device), after):  # noqa: B023
            break

        x[:] = 0
        again = threading.Thread(target=kernel.launch, args=(x,), kwargs={"device": device})
        again.daemon = True
        again.start()
        again.join(60)

        assert (x == 1).all() and gc.isenabled()
        assert not list(tmp_path.glob("*/*.part"))
    assert after > 1000


def test_ctrl_c_during_a_run_on_the_cpu_comes_after_it_and_the_next_run_works():
    script = """
@cm.kernel
def wait_for_the_signal(state):
    cm.atomic_add(state, 0, 1)
    while cm.atomic_add(state, 1, 0) == 0:
        pass
    cm.atomic_add(state, 2, 1)

def press():
    while not state[0]:
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGINT)
    state[1] = 1

signal.signal(signal.SIGINT, signal.default_int_handler)
state = np.zeros(3, np.int32)
threading.Thread(target=press, daemon=True).start()
try:
    wait_for_the_signal.launch(state, grid=8, device="cpu")
    time.sleep(60)
except KeyboardInterrupt:
    wait_for_the_signal.launch(state, grid=8, device="cpu")
    print(state[2])
"""
    assert run(script).strip() == "16"


def test_the_collector_is_left_off_if_the_program_has_turned_it_off():
    gc.disable()
    try:
        cm.kernel(add_one).compile(np.zeros(3), target="generic")
        assert not gc.isenabled()
    finally:
        gc.enable()
