"""What the tests of every distribution share."""

import os
import runpy
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import coopmat as cm

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Tests compile afresh, and leave the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COOPMAT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("COOPMAT_DEVICE", raising=False)
        yield


@pytest.fixture(scope="session")
def need():
    """`need(present, what)` skips a test that lacks a tool. Under `make test-all` it fails."""

    def check(present, what):
        if not present:
            stop = pytest.fail if os.environ.get("COOPMAT_REQUIRE_TOOLS") else pytest.skip
            stop(f"needs {what}: run `make tools`")
        return present

    return check


@pytest.fixture(scope="session")
def shared():
    """The folder of reference data beside the checkout."""
    folder = Path(__file__).resolve().parent.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return folder


@pytest.fixture
def kernel_in(tmp_path):
    """`kernel_in(text)` writes a file, and makes a kernel of the function `it` there."""

    def load(text, name="kernel.py"):
        file = Path(tempfile.mkdtemp(dir=tmp_path), name)
        file.write_text(text, encoding="utf-8")
        return cm.kernel(runpy.run_path(str(file), {"cm": cm})["it"])

    return load


@pytest.fixture(params=["sim:generic", "cpu", "emu:sm_80"])
def device(request):
    """One device for each way of running a kernel: as IR, as LLVM's machine code, and as PTX."""
    return request.param
