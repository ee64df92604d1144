import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import coopmat as cm
from coopmat import ir
from coopmat.cli import specs

MATMUL = ("emit", "--target", "generic", "--shape", "64x48x32")
KERNELS = """
import coopmat as cm
print("importing")

@cm.kernel
def scale(a: cm.Tensor, out: cm.Tensor, shape: cm.Const, factor: float):
    cm.store(out, cm.Fragment.load(cm.Role.ACC, shape, a) * factor)

@cm.kernel
def unsound(a: cm.Tensor):
    a[0] = missing
"""


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "my kernels.py"
    path.write_text(KERNELS)
    return path


def test_each_form_is_that_of_the_same_call_of_matmul(coopmat):
    a, b = cm.TensorSpec((64, 32), cm.i8), cm.TensorSpec((32, 48), cm.u8, (1, 32))
    compiled = cm.matmul.compile(a, b, target="generic", out_dtype=cm.f32)
    options = (*MATMUL, "--dtype=i8", "--b-dtype=u8", "--out-dtype=f32", "--transposed=b")
    for form in ("source", "ir", "lowered", "report"):
        assert coopmat(*options, "--form", form).out.strip() == str(getattr(compiled, form)).strip()
    as_json = coopmat(*options, "--form=ir", "--json").out
    assert ir.Kernel.from_json(as_json).digest() == compiled.ir.digest()
    assert json.loads(coopmat(*options, "--json").out)["source"] == compiled.source
    assert json.loads(coopmat(*options, "--form=report", "--json").out)["notes"] == compiled.notes


def test_a_user_s_kernel_takes_arguments_by_position_and_by_name(coopmat, file):
    arguments = ("f32[16,32].T", "f16[32,16]", "factor=-0.5", "shape=16x16x16")
    done = coopmat("emit", f"{file}:scale", *arguments, "-t", "generic", "--warps=2", "--json")
    data = json.loads(done.out)
    assert (data["name"], data["threads"]) == ("scale", 64)
    assert done.err == "importing\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "64x64"], "MxNxK"),
        (["--shape", "0x1x1"], "positive"),
        (["--dtype", "half"], "no element type half"),
        (["--form", "binary"], "--output"),
        (["--form", "binary", "-o", "FILE.bin"], "no machine code"),
        (["--warps", "2"], "only for your own kernel"),
        (["-o", "FILE/inside"], "cannot write"),
        (["FILE"], "file.py:name"),
        (["nowhere.py:scale"], "no Python file"),
        (["FILE:scal"], "It has scale, unsound."),
        (["FILE:scale", "--dtype", "f16"], "only for cm.matmul"),
        (["FILE:scale", "f32[4]"], "missing a required argument"),
        (["FILE:scale", "f32[4"], "cannot read the argument"),
        (["FILE:scale", "warps=2"], "Use --warps."),
        (["FILE:unsound", "f32[4]"], "a[0] = missing"),
        (["FILE:scale", "f32[8,8]", "f32[8,8]", "8x8x8", "2", "-o", "FILE"], "own file"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(coopmat, file, arguments, message):
    done = coopmat("emit", "-t", "generic", *(x.replace("FILE", str(file)) for x in arguments))
    assert (done.code, done.out) == (1, "")
    assert message in done.err
    assert [path for path in file.parent.iterdir() if path.is_file()] == [file]
    assert file.read_text() == KERNELS


@pytest.mark.parametrize(("text", "message"), [("x = 1 / 0", "x = 1 / 0"), ("def", "SyntaxError")])
def test_a_file_that_cannot_be_imported_is_one_message(coopmat, file, text, message):
    file.write_text(text)
    done = coopmat("emit", f"{file}:scale")
    assert done.code == 1
    assert message in done.err


def test_a_back_end_s_description_is_written_beside_its_binary(installed, tmp_path):
    run = installed(
        "[coopmat]\nextra = extra",
        """
        import coopmat as cm
        from coopmat.sdk import Binary, hookimpl

        COOPMAT_API = 1

        class Backend:
            @hookimpl
            def coopmat_table(self):
                return cm.target("generic").model_copy(update={"name": "mine"})

            @hookimpl
            def coopmat_assembler(self):
                return "1"

            @hookimpl
            def coopmat_assemble(self):
                return Binary(bytes([0, 255]), cm.Report())

            @hookimpl
            def coopmat_describe(self, compiled):
                return {"entry": compiled.ir.name}

        @hookimpl
        def coopmat_backend(name):
            return Backend() if name == "mine" else None
        """,
    )
    done = run("emit", "-t", "mine", "--shape=8x8x8", "-f", "binary", "-o", tmp_path / "k.bin")
    assert (done.code, done.out) == (0, ""), done.err
    assert (tmp_path / "k.bin").read_bytes() == bytes([0, 255])
    assert json.loads((tmp_path / "k.bin.json").read_text()) == {"entry": "matmul"}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-3", -3),
        ("1e3", 1000.0),
        ("None", None),
        ("'f16'", "f16"),
        ("f16", cm.f16),
        ("1x2x3", cm.Shape(1, 2, 3)),
        ("i8[2, 3].T", cm.TensorSpec((3, 2), cm.i8, (1, 3))),
    ],
)
def test_an_argument_is_read_as_it_looks(text, value):
    assert repr(specs.value(text)) == repr(value)


PIECES = st.sampled_from(
    ["f16", "[", "]", ",", ".T", "x", "0", "7", "9" * 5000, "-", "'", "=", "²"]
)


@given(st.lists(PIECES | st.text(max_size=2), max_size=8).map("".join))
def test_any_text_is_read_or_refused(text):
    try:
        positional, named = specs.arguments([text])
    except cm.ArgumentError:
        return
    assert len(positional) + len(named) == 1


def test_a_tuned_kernel_is_found_by_its_name(tmp_path):
    path = tmp_path / "tuned.py"
    path.write_text(KERNELS + "\ntuned = cm.autotune(scale, {'warps': [1, 2]})")

    assert specs.kernel(f"{path}:tuned")[0].kernel_function.__name__ == "scale"
