"""The example page, in headless Chromium, and its launcher."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import coopmat as cm
from coopmat_wgsl_spirv.host import Binding

from .tools import copy

SERVER = Path(__file__).parents[3] / "examples" / "browser" / "serve.py"
QUIET = [
    *("--headless", "--no-first-run", "--disable-quic", "--disable-sync", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
SOFTWARE_WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]


@pytest.fixture
def page(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    environment = os.environ | {"TMPDIR": str(tmp_path)}  # it is killed before it can clean up
    with subprocess.Popen([sys.executable, SERVER], env=environment, **pipes) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.terminate()


@pytest.mark.slow
def test_the_page_runs_an_exported_matmul_and_finds_it_right(need, tmp_path, request):
    chromium = need(shutil.which("chromium"), "chromium")
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)
    options = [*QUIET, *SOFTWARE_WEBGPU, *as_root, "--enable-logging=stderr"]
    command = [chromium, *options, f"--user-data-dir={tmp_path}", request.getfixturevalue("page")]
    # Chromium brings its own Vulkan loader and driver.
    ours = ("LD_LIBRARY_PATH", "VK_")
    environment = {name: text for name, text in os.environ.items() if not name.startswith(ours)}

    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=environment, start_new_session=True
    ) as browser:
        timer = threading.Timer(120, os.killpg, (browser.pid, signal.SIGKILL))
        timer.start()
        verdict = next((x for x in browser.stderr if re.search('"(Right|Failed):', x)), "nothing")
        timer.cancel()
        os.killpg(browser.pid, signal.SIGKILL)

    assert "Right: all 56576 cells" in verdict


@pytest.mark.slow
def test_the_launcher_throws_if_webgpu_drops_a_launch(open_driver):
    dawn, x = open_driver("wgsl-dawn-lavapipe"), np.zeros(4, np.int32)
    compiled = copy.compile(x, x, target=dawn.target)
    program, only_one = dawn.load(compiled), [Binding(dawn.array(x).owner, 0, x.nbytes)]

    with pytest.raises(cm.DeviceError, match="entries"):
        program.run(compiled.source, only_one, bytes(program.interface.arguments_bytes), (1, 1))


@pytest.mark.slow
def test_the_launcher_refuses_an_integer_that_would_wrap_around(need):
    script = f"""
import {{ packArguments }} from "{SERVER.with_name("launch.mjs").as_uri()}";
const n = {{ name: "n", kind: "scalar", dtype: "i32", offset: 0, multiple_of: 1 }};
const pack = (value) => packArguments({{ arguments_bytes: 4, arguments: [n] }}, [], {{ n: value }});
console.log(...pack(-2));
pack(2 ** 31);
"""
    command = [need(shutil.which("node"), "node"), "--input-type=module", "-e", script]

    done = subprocess.run(command, capture_output=True, text=True)

    assert done.stdout == "254 255 255 255\n"
    assert "n is 2147483648, which i32 does not hold" in done.stderr
