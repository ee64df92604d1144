import ml_dtypes
import numpy as np
import pytest

import coopmat as cm
from coopmat_cuda_ptx.emulator import load_ptx


def slot_values(rng, name, shape):
    """Small values of a type, whose products sum exactly even in f16."""
    if name[0] in "iu":
        return rng.integers(getattr(cm, name).min, getattr(cm, name).max + 1, shape).astype(float)
    return rng.choice([-3, -2, -1, -0.5, 0, 0.5, 1, 2, 3], shape)


def registers(values, name, bits):
    """`[lane, element]` as the bytes of each lane's registers."""
    dtype = getattr(cm, name)
    raw = np.ascontiguousarray(values.astype(dtype.numpy)).view(np.uint8)
    if bits == 4:
        return raw[:, ::2] & 15 | raw[:, 1::2] << 4
    return raw << 2 if dtype is cm.e2m1 else raw


def layout_of(cutlass_layouts, form, operand):
    """The index of each lane's cells into `[product, row, column]`, and the bits of a slot."""
    role, majors = operand.upper().replace("D", "C"), dict(zip("ab", form["layout"].split(".")))
    family = {"e4m3", "e5m2", "e3m2", "e2m3", "e2m1"}
    (record,) = [
        r
        for r in cutlass_layouts
        if (r["m"], r["k"], r["role"]) == (form["m"], form["k"], role)
        and form[operand] in r["types"]
        and {form["a"], *(family if form["a"] in family and form["k"] < 64 else ())}
        & set(r.get("ab_types", [form["a"]]))
        and r.get("layout", majors.get(operand)) == majors.get(operand)
    ]
    cells = np.array(record["cells"])
    product = (np.arange(32)[:, None] >> 2) % record.get("products_per_warp", 1)
    return (product, cells[..., 0], cells[..., 1]), record.get("slot_bits")


def execute(run, form, given, out, scales=(), selectors=()):
    kind, letter = ("b64", "d") if form["a"] == "f64" else ("b32", "r")
    step, body, groups = int(kind[1:]) // 8, [], []
    for n, operand in enumerate("dabc"):
        names = [f"%{letter}{8 * n + i}" for i in range(form["registers"][operand])]
        body += [f"ld.global.{kind} {name}, [%at{n}+{step * i}];" for i, name in enumerate(names)]
        groups.append("{" + ", ".join(names) + "}")
    for n, (byte, thread) in enumerate(selectors, 4):
        body.append(f"ld.global.b32 %r4{n}, [%at{n}];")
        groups += [f"%r4{n}", f"{{{byte}, {thread}}}"]
    body.append(f"{form['opcode']} {', '.join(groups)};")
    body += [
        f"st.global.{kind} [%at0+{step * i}], %{letter}{i};" for i in range(form["registers"]["d"])
    ]
    run("\n".join(body), out, *given, *scales)


def check(run, cutlass_layouts, form, matrices, expected, **scaling):
    given = []
    for operand, matrix in zip("abc", matrices):
        cells, bits = layout_of(cutlass_layouts, form, operand)
        given.append(registers(matrix[cells], form[operand], bits))
    wanted = expected[layout_of(cutlass_layouts, form, "d")[0]]
    out = np.zeros(wanted.shape, getattr(cm, form["d"]).numpy)
    execute(run, form, given, out, **scaling)
    np.testing.assert_array_equal(out, wanted.astype(out.dtype), form["opcode"])


def operands(rng, form):
    m, n, k = form["m"], form["n"], form["k"]
    a, b = slot_values(rng, form["a"], (4, m, k)), slot_values(rng, form["b"], (4, k, n))
    return a, b, rng.integers(-50, 50, (4, m, n))


def form_of(accepted, part):
    return next(form for form in accepted["instructions"] if part in form["opcode"])


def test_every_form_that_ptxas_accepts_multiplies(run, accepted, cutlass_layouts):
    rng = np.random.default_rng(0)
    forms = [form for form in accepted["instructions"] if form["family"] == "mma"]
    assert len(forms) > 100
    for form in forms:
        a, b, c = operands(rng, form)
        check(run, cutlass_layouts, form, (a, b, c), a @ b + c)


def test_every_scaled_form_takes_the_scales_that_its_selectors_name(run, accepted, cutlass_layouts):
    rng = np.random.default_rng(1)
    forms = [form for form in accepted["instructions"] if form["family"] == "mma_scaled"]
    assert len(forms) > 25
    for form in forms * 3:
        (a, b, c), count = operands(rng, form), form["scales"]
        selectors = [(count * rng.integers(4 // count), rng.integers(n)) for n in (2, 4)]
        values = 2.0 ** rng.integers(-2, 3, (2, 32, 4))
        if form["scale_type"] == "ue8m0":
            raw = values.astype(ml_dtypes.float8_e8m0fnu)
        else:  # its sign is ignored
            values = 1.5 * values
            raw = (values * rng.choice([-1, 1], values.shape)).astype(ml_dtypes.float8_e4m3fn)
        (byte_a, thread_a), (byte_b, thread_b) = selectors
        of_a, of_b = np.zeros((16, count)), np.zeros((8, count))
        for lane in range(32):
            if lane % 4 // 2 == thread_a:
                of_a[lane // 4 + 8 * (lane % 2)] = values[0, lane, byte_a : byte_a + count]
            if lane % 4 == thread_b:
                of_b[lane // 4] = values[1, lane, byte_b : byte_b + count]
        of_a, of_b = (np.repeat(x, form["k"] // count, 1) for x in (of_a, of_b))
        expected = (a * of_a) @ (b * of_b.T) + c
        check(run, cutlass_layouts, form, (a, b, c), expected, scales=raw, selectors=selectors)


@pytest.mark.parametrize("selectors", [[(1, 0), (0, 0)], [(0, 2), (0, 0)], [(0, 0), (4, 0)]])
def test_a_selector_out_of_range_is_caught(run, accepted, selectors):
    zeros = np.zeros((32, 16), np.uint8)
    with pytest.raises(cm.SimulationError, match=r"selectors .* out of range"):
        execute(run, form_of(accepted, "2X"), [zeros] * 3, zeros, [zeros] * 2, selectors)


def test_tf32_operands_are_truncated(run, accepted, cutlass_layouts):
    form = form_of(accepted, "m16n8k4.row.col.f32.tf32")
    a, b, c = np.full((1, 16, 4), 1 + 2**-10 - 2**-20), np.ones((1, 4, 8)), np.zeros((1, 16, 8))
    check(run, cutlass_layouts, form, (a, b, c), c + 4)


def test_an_integer_sum_wraps_unless_it_is_told_to_saturate(run, accepted, cutlass_layouts):
    form = form_of(accepted, "m8n8k16.row.col.s32.s8.s8")
    saturating = form | {"opcode": form["opcode"].replace(".s32.s8", ".satfinite.s32.s8")}
    matrices = np.ones((1, 8, 16)), np.ones((1, 16, 8)), np.full((1, 8, 8), 2**31 - 1)
    check(run, cutlass_layouts, form, matrices, np.full((1, 8, 8), 15 - 2**31))
    check(run, cutlass_layouts, saturating, matrices, matrices[2])


def test_forms_that_compute_nothing_on_a_gpu_are_refused(accepted):
    for form in accepted["accepted_but_no_code"]:
        with pytest.raises(cm.UnsupportedError, match=form["opcode"]):
            load_ptx(f".entry k() {{ {form['opcode']} a, b, c, d; }}")


def test_a_product_needs_the_whole_warp(run):
    body = """setp.lt.u32 %p0, %t, 16;
        @%p0 mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%r0, %r1}, {%t}, {%t}, {%t, %t};"""
    with pytest.raises(cm.SimulationError, match="lanes have diverged"):
        run(body)


@pytest.mark.parametrize("transposed", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("name", ["ldmatrix", "stmatrix"])
def test_matrices_move_between_rows_and_fragments(run, name, count, transposed):
    rows = np.arange(256, dtype=np.uint16).reshape(32, 8)
    matrices = rows[::-1].reshape(4, 8, 8)  # each lane names the row of the lane opposite
    matrices = matrices.swapaxes(1, 2) if transposed else matrices
    held = np.array(
        [[m[lane // 4, lane % 4 * 2 + i] for m in matrices for i in (0, 1)] for lane in range(32)]
    )
    opcode = f"{name}.sync.aligned.m8n8.x{count}{transposed}.shared.b16"
    four, some = "{%r0, %r1, %r2, %r3}", "{" + ", ".join(f"%r{i}" for i in range(count)) + "}"
    moves = {
        "ldmatrix": f"st.shared.v4.b32 [%r5], {four}; bar.sync 0; {opcode} {some}, [%r6];",
        "stmatrix": f"{opcode} [%r6], {some}; bar.sync 0; setp.ge.u32 %p0, %t, {32 - 8 * count};"
        f"@%p0 ld.shared.v4.b32 {four}, [%r5];",
    }
    body = f"""mov.u32 %r4, smem; mad.lo.u32 %r5, %t, 16, %r4;
        xor.b32 %r6, %t, 31; mad.lo.u32 %r6, %r6, 16, %r4;
        ld.global.v4.b32 {four}, [%at0]; {moves[name]} st.global.v4.b32 [%at0], {four};"""
    data = (rows if name == "ldmatrix" else held).copy()

    run(body, data, shared=512)

    if name == "ldmatrix":
        np.testing.assert_array_equal(data[:, : 2 * count], held[:, : 2 * count])
    else:
        np.testing.assert_array_equal(data[-8 * count :], rows[-8 * count :])


def test_only_turing_wants_an_address_from_lanes_that_give_no_row(run):
    body = """mov.u32 %r4, smem; mad.lo.u32 %r4, %t, 16, %r4; setp.lt.u32 %p0, %t, 8;
        @%p0 st.shared.v4.b32 [%r4], {%t, %t, %t, %t}; bar.sync 0;
        ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%r4];"""
    run(body, shared=128, target="sm_80")
    with pytest.raises(cm.SimulationError, match=r"out of bounds.*lane 8"):
        run(body, shared=128, target="sm_75")
