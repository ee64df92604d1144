import re
import shutil
import subprocess

import pytest

import coopmat as cm
from coopmat_amdgpu_llvm.chips import Chip
from coopmat_amdgpu_llvm.toolchain import assemble, listing

from ..tools import one_product

_SQUARE = cm.TensorSpec((4096, 4096), cm.f16)


@pytest.mark.parametrize(
    ("says", "problem"),
    [(None, "none was found"), ("Debian LLD 14.0.6", "version 14"), ("GNU ld 2.40", "not one")],
)
def test_a_missing_or_old_linker_says_what_to_install(says, problem, tmp_path, monkeypatch):
    path = tmp_path / "ld.lld"
    if says:
        path.write_text(f"#!/bin/sh\necho {says}\n")
        path.chmod(0o755)
    monkeypatch.setenv("COOPMAT_LLD", str(path))
    compiled = one_product.compile(*[_SQUARE] * 3, cm.Shape(16, 16, 16), target="gfx1101")

    with pytest.raises(cm.UnsupportedError, match=problem) as caught:
        _ = compiled.binary

    assert "lld-19" in caught.value.hint
    assert "llvm.amdgcn.wmma" in compiled.source


@pytest.mark.slow
def test_a_misspelt_intrinsic_does_not_link(lld):
    source = one_product.compile(*[_SQUARE] * 3, cm.Shape(16, 16, 16), target="gfx1100").source

    with pytest.raises(cm.UnsupportedError):
        assemble(source.replace("amdgcn.wmma", "amdgcn.wmmb"), Chip.named("gfx1100"))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx1100", "gfx1201+wave64", "gfx942"])
def test_the_report_agrees_with_llvms_own_tools(target, lld, need, tmp_path):
    tools = [need(shutil.which(f"llvm-{x}-21"), f"llvm-{x} 21") for x in ("readelf", "objdump")]
    compiled = cm.matmul.compile(_SQUARE, _SQUARE, target=target)
    (path := tmp_path / "kernel.hsaco").write_bytes(compiled.binary)

    header = subprocess.check_output([tools[0], "-h", "--notes", "--dyn-syms", path], text=True)
    code = subprocess.check_output([tools[1], "-d", "--symbolize-operands", path], text=True)

    def field(name):
        return int(re.search(rf"{name}: +(\d+)", header)[1])

    report = compiled.report
    assert "DYN (Shared object file)" in header and "cm_matmul.kd" in header
    assert field("ABI Version") == 3  # code object version 5
    assert field(".wavefront_size") == compiled.target.lanes
    assert report.registers == field(".vgpr_count")
    assert report.shared_bytes == field(".group_segment_fixed_size")
    loops = [x[1] for x in re.findall(r"(?s)<(L\d+)>:\n(?=(.*?branch\w+ \1\b))", code)]
    main = min((x for x in loops if re.search("v_wmma|v_mfma", x)), key=len)
    assert sum(report.main_loop.values()) == sum(x[:1] == "\t" for x in main.splitlines())


@pytest.mark.slow
def test_spills_are_reported_in_bytes(lld):
    compiled = one_product.compile(*[_SQUARE] * 3, cm.Shape(128, 96, 16), target="gfx1100")

    assert compiled.report.spills >= 4 * (128 * 96 // 32 - 256)
    assert any(text.startswith("scratch_") for text in listing.instructions(compiled.binary))
