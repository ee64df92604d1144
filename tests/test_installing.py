"""What a user gets in an empty environment, far from the checkout."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
DEVICES = {  # one of each plugin that needs no driver
    "plugins/cpu_llvm": "cpu",
    "plugins/cuda_ptx": "emu:sm_80",
    "plugins/amdgpu_llvm": "emu:gfx942",
    "plugins/wgsl_spirv": "sim:spirv-nvidia",
}
FOLDERS = [".", *DEVICES, "conformance"]


def run(*command, cwd, check=True):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout if check else done.stderr


class Release:
    """The working tree as a repository of its own and as wheels, with all that they need.

    Only `pip wheel` uses the network. The many installations are left to uv, which links files.
    """

    def __init__(self, place):
        self.place, self.tree = place, place / "a repository"
        self.wheels, self.needs = place / "wheels", place / "needs"
        skipped = shutil.ignore_patterns("__pycache__", ".*")
        for folder in ("core/coopmat", *FOLDERS[1:]):
            shutil.copytree(ROOT / folder, self.tree / folder, ignore=skipped)
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, self.tree)
        git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        for step in (["init"], ["add", "--force", "."], ["commit", "--no-verify", "-m", "Release"]):
            run(*git, *step, cwd=self.tree)
        self.sources = {"git": {}, "wheels": {}}
        for folder in FOLDERS:
            output = self.wheels / "next"
            # This builds the sdist, and then the wheel from that.
            build = ["--no-build-isolation", "--python", sys.executable, "--out-dir", output]
            self.uv("build", *build, self.tree / folder)
            (wheel,) = output.glob("*.whl")
            self.sources["wheels"][folder] = wheel.rename(self.wheels / wheel.name)
            inside = "" if folder == "." else f"#subdirectory={folder}"
            self.sources["git"][folder] = f"git+{self.tree.as_uri()}{inside}"
        options = ["--constraint", ROOT / "constraints.txt", "--wheel-dir", self.needs]
        wanted = ["hatchling", *self.sources["wheels"].values()]
        run(sys.executable, "-m", "pip", "wheel", *options, *wanted, cwd=place)
        for ours in self.needs.glob("coopmat*"):
            ours.unlink()
        self.offline = ["--no-index", "--find-links", self.needs]

    def uv(self, *arguments):
        options = ["--no-config", "--offline", "--cache-dir", self.place / "cache"]
        run(sys.executable, "-m", "uv", *options, *arguments, cwd=self.place)

    def environment(self):
        """Each lies where the last did, so that the bytecode of NumPy and the rest still serves."""
        self.uv("venv", "--clear", "--python", sys.executable, self.place / "environment")
        return self.place / "environment" / "bin"

    def installed(self, source, *folders):
        """The folder of programs of a new environment that has core and those distributions."""
        programs, given = self.environment(), map(self.sources[source].get, (".", *folders))
        self.uv("pip", "install", "--python", programs / "python", *self.offline, *given)
        return programs

    def pip_install(self, programs, *given):
        pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
        run(*pip, "install", *self.offline, *given, cwd=self.place)


@pytest.fixture(scope="module")
def release(tmp_path_factory, need):
    need(shutil.which("git"), "git")
    need(shutil.which("uv", path=Path(sys.executable).parent), "uv")
    place = tmp_path_factory.mktemp("release")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "GIT_DIR", "GIT_INDEX_FILE"):
            patch.delenv(name, raising=False)
        patch.setenv("PYTHONPYCACHEPREFIX", str(place / "bytecode"))
        yield Release(place)


@pytest.fixture(params=["wheels", "git"])
def source(request):
    return request.param


def demo(programs, *arguments):
    result = json.loads(run(programs / "coopmat", "demo", "--json", *arguments, cwd=programs))
    assert result["failure"] is None and not result["broken"]
    return result


def test_core_alone_runs_the_demo_and_says_what_else_to_install(release, source, tmp_path):
    programs = release.installed(source)

    assert demo(programs)["device"] == "sim:generic"
    for command, missing in (("conform", "conformance"), ("demo --device hip:0", "amdgpu_llvm")):
        said = run(programs / "coopmat", *command.split(), cwd=tmp_path, check=False)
        assert re.search(f"Run: pip install .*{missing}", said)


@pytest.mark.parametrize("plugin", DEVICES)
def test_core_with_one_plugin_runs_the_demo(release, source, plugin):
    programs = release.installed(source, plugin)

    assert demo(programs, "--size", "32", "--device", DEVICES[plugin])["device"] == DEVICES[plugin]


def test_the_conformance_package_runs(release, source, tmp_path):
    programs, report = release.installed(source, "conformance"), tmp_path / "report"
    chosen = ["--device", "sim:generic", "-k", "atomic", "--json", report, "--html", "page"]

    run(programs / "coopmat", "conform", *chosen, cwd=tmp_path)

    assert {case["outcome"] for case in json.loads(report.read_text())["cases"]} == {"passed"}
    assert "sim:generic" in (tmp_path / "page").read_text()


def test_pip_follows_the_advice_for_cuda_in_under_200_mb(release, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPYCACHEPREFIX")  # the bytecode that pip writes counts too
    programs = release.environment()
    release.pip_install(programs, release.sources["git"]["."])
    said = run(programs / "coopmat", "demo", "--device", "emu:sm_80", cwd=tmp_path, check=False)

    release.pip_install(programs, *shlex.split(re.search("Run: pip install (.*)", said)[1]))

    assert demo(programs, "--size", "32", "--device", "emu:sm_80")["evidence"] == "emulated"
    size = sum(path.lstat().st_size for path in programs.parent.rglob("*"))
    print(f"core with the CUDA plugin takes {size / 1e6:.0f} MB")
    assert size < 200e6
