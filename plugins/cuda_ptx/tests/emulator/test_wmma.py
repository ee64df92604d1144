import numpy as np
import pytest

import coopmat as cm

A, B, C = ("{" + ", ".join(f"%r{8 * n + i}" for i in range(8)) + "}" for n in range(3))


def stored(matrix, name, major):
    """The bytes of a matrix whose lines are 32 bytes apart from each other, and their stride."""
    dtype = getattr(cm, name)
    raw = np.ascontiguousarray((matrix if major == "row" else matrix.T).astype(dtype.numpy))
    raw = raw.view(np.uint8)
    if dtype.bits == 4:
        raw = raw[:, ::2] & 15 | raw[:, 1::2] << 4
    padded = np.pad(raw, [(0, 0), (0, 32 + -raw.shape[1] % 32)], constant_values=0xFF)
    return padded, padded.shape[1] * 8 // dtype.bits


def test_every_form_that_ptxas_accepts_loads_multiplies_and_stores(run, accepted, on_a_boundary):
    rng = np.random.default_rng(0)
    forms = [form for form in accepted["instructions"] if form["family"] == "wmma"]
    assert len(forms) > 80
    for form in forms:
        m, n, k = form["m"], form["n"], form["k"]
        low = 0 if form["a"][0] == "u" else -7
        a, b, c = (rng.integers(low, 8, shape) for shape in [(m, k), (k, n), (m, n)])
        majors = [*form["layout"].split("."), *rng.choice(["row", "col"], 2)]
        arrays, body, groups = [], [], []
        for i, (role, matrix, major) in enumerate(zip("abcd", (a, b, c, a @ b + c), majors)):
            data, stride = stored(matrix, form[role], major)
            arrays.append(on_a_boundary(data))
            letter = "d" if form["a"] == "f64" else "r"
            names = [f"%{letter}{8 * i + j}" for j in range(form["registers"][role])]
            groups.append("{" + ", ".join(names) + "}")
            rest = f"{role}.sync.aligned.{major}.m{m}n{n}k{k}.global.{form[role].replace('i', 's')}"
            if role == "d":
                body.append(f"{form['opcode']} {groups[3]}, {', '.join(groups[:3])};")
                body.append(f"wmma.store.{rest} [%base3], {groups[3]}, {stride};")
            else:
                body.append(f"wmma.load.{rest} {groups[i]}, [%base{i}], {stride};")
        arrays[3][...] = 0xFF

        run("\n".join(body), *arrays)

        np.testing.assert_array_equal(arrays[3], data, form["opcode"])


@pytest.mark.parametrize(("loaded_as", "right"), [("row", True), ("col", False)])
def test_a_fragment_is_good_only_for_the_major_order_it_was_loaded_in(
    run, on_a_boundary, loaded_as, right
):
    eye, out = on_a_boundary(np.eye(16, dtype="f2")), on_a_boundary(np.zeros((16, 16), "f4"))
    body = f"""wmma.load.a.sync.aligned.{loaded_as}.m16n16k16.f16 {A}, [%base0];
        wmma.load.b.sync.aligned.row.m16n16k16.f16 {B}, [%base0];
        wmma.load.c.sync.aligned.row.m16n16k16.f32 {C}, [%base1];
        wmma.mma.sync.aligned.row.row.m16n16k16.f32.f32 {C}, {A}, {B}, {C};
        wmma.store.d.sync.aligned.row.m16n16k16.f32 [%base1], {C};"""
    run(body, eye, out)
    assert np.array_equal(out, eye) == right


@pytest.mark.parametrize(
    ("operands", "complaint"),
    [
        ("[%base0+16], 16", "an address that is aligned to the fragment's 32 bytes"),
        ("[%base0], 24", "a stride that is aligned to the fragment's 32 bytes"),
        ("[%base0], 0", "a stride of at least 16"),
        ("[%at0], 16", "the same address and stride in every lane"),
        ("[%base0], 256", "out of bounds"),
    ],
)
def test_the_rules_for_addresses_are_checked(run, on_a_boundary, operands, complaint):
    with pytest.raises(cm.SimulationError, match=complaint):
        body = f"wmma.load.a.sync.aligned.row.m16n16k16.global.f16 {A}, {operands};"
        run(body, on_a_boundary(np.zeros((32, 32), "f2")))


def test_a_load_of_what_the_warp_stored_needs_a_barrier(run):
    store = f"wmma.store.d.sync.aligned.row.m16n16k16.shared.f32 [smem], {C};"
    load = f"wmma.load.c.sync.aligned.row.m16n16k16.shared.f32 {C}, [smem];"
    run(f"{store} bar.warp.sync 0xffffffff; {load}", shared=1024)
    with pytest.raises(cm.SimulationError, match="race"):
        run(store + load, shared=1024)
