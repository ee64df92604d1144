"""Names and strings from a user's kernel stay text in every target's source."""

import ctypes

import numpy as np
import pytest

import coopmat as cm

SOURCE = """
import numpy as np
ARRAYS = {{{text!r}: np.ones(1, np.float32)}}

def it({0}: cm.Tensor, {1}: int):
    {2} = {0}[0, 0] + {1}
    {3} = cm.shared(4, cm.f32)
    {4} = cm.Fragment.load(cm.Role.ACC, cm.Shape(8, 8, 8), {0})
    if cm.thread_id() == 0:
        {2} += ARRAYS[{text!r}][0]
        {3}[0] = {2}
        print({text!r}, {1})
    cm.barrier()
    assert {1} < 5, {text!r}
    cm.store({0}, {4} + {3}[0])

it.__name__ = {name!r}
"""
MARKS = '"; ret; } \\ %s %n {0} */ /* // \r\t ??/ é \u2028 😀 $1 \\u0041 \\'
CASES = {  # the kernel's name, those in it, its file's, its text, and how that is shown
    "marks": ('a"\n b{%s', "größe gröÞe 变 量 _", 'a"\n*\\ é%s{}.py', f"{MARKS}\nand more", None),
    "reserved": ("main", "fn var tid struct x_shape0", "memcpy.py", "", None),
    "long": ("k" * 3000, " ".join(c * 3000 for c in "abvsf"), "k.py", "x" * 5000, None),
    "unencodable": ("memcpy", "a b v s f", "a\udc80.py", "a\0b\udc80", "a\\x00b\\udc80"),
}
DRIVERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("vulkan:0", "webgpu:0", "c")]


@pytest.fixture(params=CASES)
def case(request, kernel_in):
    name, names, file, text, shown = CASES[request.param]
    return kernel_in(SOURCE.format(*names.split(), text=text, name=name), file), shown or text


@pytest.mark.parametrize("device", ["sim:generic", "cpu", "emu:sm_80", "emu:gfx1100", *DRIVERS])
def test_the_kernel_runs_and_its_text_arrives(case, device, capfd, need):
    (kernel, text), x = case, np.ones((8, 8), np.float32)
    if device.endswith(":0"):
        need(device in [present.name for present in cm.devices()], f"the device {device}")

    kernel.launch(x, 2, device=device)
    cm.device(device).synchronize()
    ctypes.CDLL(None).fflush(None)

    assert (x == 5).all()
    assert capfd.readouterr().out.replace("\r", "\n") == f"{text} 2\n".replace("\r", "\n")
    with pytest.raises(cm.CoopmatError) as caught:
        kernel.launch(x, 7, device=device)
        cm.device(device).synchronize()
    assert all(line in str(caught.value) for line in text.split("\n"))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942", "spirv-nvidia"])
def test_the_vendors_assembler_accepts_it(case, target, need):
    compiled = case[0].compile(cm.TensorSpec((8, 8), cm.f32), 2, target=target)
    try:
        assert compiled.binary
    except cm.UnsupportedError as error:
        need("nstall" not in (error.hint or ""), error.cause)
        raise
