"""Exports cm.matmul as WGSL, and serves a page that runs it, to this machine only.

Run `python examples/browser/serve.py`, and open the address that it prints.
"""

import contextlib
import functools
import shutil
import subprocess
import sysconfig
import tempfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("index.html", "launch.mjs"):
            shutil.copy(Path(__file__).with_name(name), folder)
        emit = ["emit", "--target", "wgsl", "--dtype", "f32", "--shape", "256x256x256"]
        output = ["--output", str(Path(folder, "matmul.wgsl"))]
        subprocess.run([Path(sysconfig.get_path("scripts"), "coopmat"), *emit, *output], check=True)

        handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
        with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            print(f"Open http://127.0.0.1:{server.server_port}/ (Ctrl-C stops this)", flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                server.serve_forever()


if __name__ == "__main__":
    main()
