"""The example page, in headless Chromium."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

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
