import pytest

import coopmat as cm
from coopmat_amdgpu_llvm.toolchain import linker


@pytest.fixture(scope="session")
def lld(need):
    """The path of a linker."""
    try:
        return linker.find()[0]
    except cm.UnsupportedError:
        return need(None, "ld.lld 19 or later")
