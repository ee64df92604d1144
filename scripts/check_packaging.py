"""Builds each distribution's wheel and sdist, and checks that they hold just what they should.

They are kept in the folder that is named, if one is.
"""

import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SDIST_EXTRAS = {"LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}


def settings(folder: Path) -> dict[str, Any]:
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))


def packages() -> dict[Path, Path]:
    """The package of each distribution, by the distribution's folder."""
    others = ("plugins/*", "conformance", "examples/*")
    found = [x.parent for place in others for x in ROOT.glob(f"{place}/coopmat_*/__init__.py")]
    return {ROOT: ROOT / "core" / "coopmat"} | {package.parent: package for package in found}


def archive_faults(folder: Path, package: Path, output: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "hatchling", "build", "--directory", str(output)]
    subprocess.run(command, cwd=folder, check=True)
    stem = f"{package.name}-{settings(folder)['project']['version']}"
    with zipfile.ZipFile(output / f"{stem}-py3-none-any.whl") as wheel:
        in_wheel = {name for name in wheel.namelist() if ".dist-info/" not in name}
        if wheel.read(f"{stem}.dist-info/licenses/LICENSE") != (ROOT / "LICENSE").read_bytes():
            yield f"the licence of {stem} differs from the root's"
    with tarfile.open(output / f"{stem}.tar.gz") as sdist:
        in_sdist = {name.partition("/")[2] for name in sdist.getnames()} - {".gitignore"}

    files = {x for x in package.rglob("*") if x.is_file() and x.suffix != ".pyc"}
    files.add(package / "py.typed")
    for archive, held, base, extras in (
        ("wheel", in_wheel, package.parent, set()),
        ("sdist", in_sdist, folder, SDIST_EXTRAS),
    ):
        wanted = {file.relative_to(base).as_posix() for file in files} | extras
        yield from (f"the {archive} of {stem} has {name}" for name in sorted(held - wanted))
        yield from (f"the {archive} of {stem} lacks {name}" for name in sorted(wanted - held))


def faults(output: Path) -> Iterator[str]:
    root = settings(ROOT)
    version = root["project"]["version"]
    for folder, package in packages().items():
        yield from archive_faults(folder, package, output)
        project = settings(folder)["project"]
        if folder != ROOT and (
            project["version"] != version or f"coopmat=={version}" not in project["dependencies"]
        ):
            yield f"{project['name']} must have the version {version}, and need that coopmat"
        if package.name not in root["tool"]["importlinter"]["root_packages"]:
            yield f"add {package.name} to root_packages in pyproject.toml"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit("\n".join(faults(Path([*sys.argv, scratch][1]).resolve())) or None)
