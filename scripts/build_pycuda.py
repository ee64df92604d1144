"""Builds PyCUDA and installs it beside the Python that runs this, for the tests.

It takes PyPI and a C++ compiler: no CUDA toolkit, driver or GPU. Where PyCUDA is installed already,
it does nothing. The build leaves out `pycuda.curandom`.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

PYCUDA = "pycuda==2026.1"
HEADERS = ("nvidia-cuda-runtime>=13,<14", "nvidia-cuda-profiler-api>=13,<14")


def pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def build(folder: Path, compiler: str) -> None:
    pip("install", "--no-deps", "--target", folder, *HEADERS)
    pip("download", "--no-deps", "--no-binary", "pycuda", "--dest", folder, PYCUDA)
    (archive,) = folder.glob("pycuda-*.tar.gz")
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    source = folder / archive.name.removesuffix(".tar.gz")

    # The linker wants the driver only for its name, so an empty library will do.
    empty = ["-shared", "-x", "c++", os.devnull, "-Wl,-soname,libcuda.so.1"]
    driver = folder / "libcuda.so"
    subprocess.run([compiler, *empty, "-o", driver], check=True)
    settings = {
        "CUDA_ROOT": str(folder / "nvidia" / "cu13"),
        "CUDA_ENABLE_CURAND": False,
        "CUDADRV_LIB_DIR": [str(folder)],
        "CXXFLAGS": ["-O1", "-g0", "-w"],  # quicker to build than its -O3
        "LDFLAGS": ["-Wl,--no-as-needed", str(driver)],
    }
    lines = [f"{name} = {value!r}\n" for name, value in settings.items()]
    (source / "siteconf.py").write_text("".join(lines), encoding="utf-8")
    pip("install", source)


def main() -> None:
    if importlib.util.find_spec("pycuda"):
        print("PyCUDA is installed already.")
        return
    compiler = shutil.which("c++")
    if compiler is None:
        sys.exit("Building PyCUDA needs a C++ compiler: install g++.")
    print("Building PyCUDA, which takes a few minutes.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder), compiler)


if __name__ == "__main__":
    main()
