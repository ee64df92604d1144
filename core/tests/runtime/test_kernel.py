import subprocess
import sys

import numpy as np
import pytest

import coopmat as cm


@cm.kernel
def fill(out: cm.Tensor, value: float, count: int = 1, also: cm.Tensor = None):
    if cm.thread_id() == 0:
        for i in range(count):
            out[i] = value if also is None else also[i]


def test_arguments_go_by_position_or_name(device):
    out = np.zeros(3, np.float32)

    fill.launch(out, count=2, value=3, device=device)
    assert out.tolist() == [3, 3, 0]
    fill.launch(out, 0.5, also=np.array([7, 0]), device=device)
    assert out.tolist() == [7, 3, 0]


def test_a_kernel_is_not_specialised_on_sizes():
    def compiled(length, value):
        return fill.compile(cm.TensorSpec((length,), cm.f32), value, length, target="generic")

    assert compiled(32, 1.0) is compiled(4096, 2.0)
    assert compiled(33, 1.0) is compiled(1001, 1.0) is not compiled(32, 1.0)
    assert (compiled(32, 1.0).ir.index, compiled(2**31, 1.0).ir.index) == (cm.i32, cm.i64)


@pytest.mark.parametrize(
    "number", [True, -5, 2**40, np.int8(-3), np.uint64(2**63), np.float16(0.5), 0.1]
)
def test_every_kind_of_number_arrives(device, number):
    @cm.kernel
    def put(out: cm.Tensor, x):
        out[0] = x

    out = np.zeros(1)
    put.launch(out, number, device=device)

    assert out[0] == float(number)


@pytest.mark.parametrize(
    ("args", "options", "cause"),
    [
        (([0.0], 1.0), {}, "out must be an array, not a list"),
        ((np.zeros(1), "1"), {}, "value must be a number"),
        ((np.zeros(1), 1.0, 1.5), {}, "count must be an integer"),
        ((np.zeros(1),), {}, "missing a required argument"),
        ((np.zeros(1, complex), 1.0), {}, "no element type complex128"),
        ((np.broadcast_to(0.0, 1), 1.0), {}, "out is read-only"),
        ((cm.TensorSpec((1,), cm.f32), 1.0), {}, "only compile"),
        ((np.zeros(1), 1.0), {"grid": -1}, "a grid is"),
        ((np.zeros(1), 1.0), {"grid": (1, 70000)}, "too large"),
        ((np.zeros(1), 1.0), {"warps": 33}, "1 to 32 warps"),
    ],
)
def test_a_wrong_launch_is_refused(args, options, cause):
    with pytest.raises(cm.ArgumentError, match=cause):
        fill.launch(*args, **options, device="sim:generic")


def test_too_much_shared_memory_is_refused():
    @cm.kernel
    def greedy(out: cm.Tensor):
        cm.shared(1 << 20, cm.f32)[0] = 1

    with pytest.raises(cm.UnsupportedError, match="needs 4,194,304 bytes of shared memory"):
        greedy.compile(np.zeros(1), target="sm_80")


def test_an_unknown_device_lists_the_known_ones():
    with pytest.raises(cm.DeviceError, match="Did you mean cpu"):
        cm.device("cpuu")


def test_the_environment_names_the_default_device(monkeypatch):
    assert cm.device().name == "cpu"
    monkeypatch.setenv("COOPMAT_DEVICE", "sim:sm_80")
    assert cm.device().name == "sim:sm_80"


def test_importing_loads_no_plugin_driver_or_compiler():
    heavy = "('coopmat_', 'llvmlite', 'cuda', 'ml_dtypes', 'torch', 'typer', 'rich')"
    script = f"import sys, coopmat; print([m for m in sys.modules if m.startswith({heavy})])"

    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_names_and_strings_cannot_break_the_emitted_source(device, capfd):
    @cm.kernel
    def größe(straße: cm.Tensor):
        ret = straße[0] + 1
        if cm.thread_id() == 0:
            print('"; ret; } \\ \n%s é', ret)

    größe.launch(np.zeros(1, np.int32), device=device)

    assert capfd.readouterr().out == '"; ret; } \\ \n%s é 1\n'
