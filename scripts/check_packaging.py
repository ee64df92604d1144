"""Checks that core's wheel and sdist hold only core, and that import-linter sees every package."""

import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SDIST_EXTRAS = {".gitignore", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}


def built() -> dict[str, set[str]]:
    """The files of each archive, named as in the wheel and without its metadata."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "hatchling", "build", "--directory", folder]
        subprocess.run(command, cwd=ROOT, check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            in_wheel = {name for name in wheel.namelist() if ".dist-info/" not in name}
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as sdist:
            in_sdist = {name.partition("/")[2] for name in sdist.getnames()} - SDIST_EXTRAS
    return {"wheel": in_wheel, "sdist": {name.removeprefix("core/") for name in in_sdist}}


def faults() -> Iterator[str]:
    modules = (ROOT / "core" / "coopmat").rglob("*.py")
    core = {path.relative_to(ROOT / "core").as_posix() for path in modules} | {"coopmat/py.typed"}
    for archive, names in built().items():
        yield from (f"core's {archive} has {name}" for name in sorted(names - core))
        yield from (f"core's {archive} lacks {name}" for name in sorted(core - names))

    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    for pattern in ("plugins/*", "conformance", "examples/*"):
        for package in ROOT.glob(f"{pattern}/coopmat_*/__init__.py"):
            if package.parent.name not in settings["tool"]["importlinter"]["root_packages"]:
                yield f"add {package.parent.name} to root_packages in pyproject.toml"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
