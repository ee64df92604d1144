"""Plugins that are wrong on purpose. Each is the example plugin with one fault."""

import ctypes
import dataclasses
import re
import time

import coopmat as cm
from coopmat import Role
from coopmat.ir import ops
from coopmat.sdk import fragments, hookimpl
from coopmat_c_plugin import backend, device
from coopmat_c_plugin.emitter import Emitter, assign, at

COOPMAT_API = 1
MARKUP = '<script>alert("&")</script>[/bold]'


class Sound(backend.Backend):
    def __init__(self, name):
        self.name = name

    def changes(self):
        """To the table."""
        return {}

    def rewrite(self, op, text):
        """The C for an op."""
        return text

    def launch(self, run, arguments, grid):
        run(arguments, grid, None)

    @hookimpl
    def coopmat_table(self):
        return cm.Target(**dict(super().coopmat_table()) | {"name": self.name} | self.changes())

    @hookimpl
    def coopmat_emit(self, kernel):
        emitter = Emitter(kernel)
        right = emitter.statement
        emitter.statement = lambda op: self.rewrite(op, right(op))
        return emitter.source()


def miswriting(kind, wrong, /, **fields):
    """A back end that writes `wrong(op, text)` for some ops."""

    class Miswriting(Sound):
        def rewrite(self, op, text):
            chosen = isinstance(op, kind) and all(getattr(op, k) == v for k, v in fields.items())
            return wrong(op, text) if chosen else text

    return Miswriting


def with_a(formula, **fields):
    """A back end whose instruction reads each element of A as `formula` of it."""
    return miswriting(
        ops.Mma,
        lambda op, text: text.replace(at(op.a, "k"), formula.format(at(op.a, "k"))),
        **fields,
    )


def declaring(role, change):
    class Misdeclaring(Sound):
        def changes(self):
            rows = [
                row.model_copy(update={"layouts": row.layouts | {role: change(row.layout(role))}})
                for row in backend.ROWS
            ]
            return {"mma": rows}

    return Misdeclaring


def seeing(hook, change):
    """A back end whose loads or stores take the view for `change(builder, fragment, view)`."""

    class Loading(Sound):
        @hookimpl
        def coopmat_load(self, lowering, fragment, view, fill):
            fragments.load(lowering, fragment, change(lowering, fragment.fragment, view), fill)
            return True

    class Storing(Sound):
        @hookimpl
        def coopmat_store(self, lowering, fragment, view, function):
            fragments.store(lowering, fragment, change(lowering, fragment.fragment, view), function)
            return True

    return {"load": Loading, "store": Storing}[hook]


def launching(wrong):
    return type("Mislaunching", (Sound,), {"launch": lambda self, *given: wrong(*given)})


def _tight(b, fragment, view):
    return dataclasses.replace(view, strides=(b.expr(fragment.cols), b.expr(1)))


def _endless(b, fragment, view):
    return dataclasses.replace(view, shape=(b.expr(fragment.rows), b.expr(fragment.cols)))


def _swapped_lanes(layout):
    first, second, *rest = layout.lane_bases
    return cm.Layout(lane_bases=(second, first, *rest), element_bases=layout.element_bases)


def _refuse(op, text):
    raise cm.UnsupportedError("this instruction is not written yet")


def _spoil_an_input(run, arguments, grid):
    run(arguments, grid, None)
    ctypes.memset(arguments[0].base, 0, 4)


class FillingWithZero(Sound):
    @hookimpl
    def coopmat_fill(self, lowering, fragment, value):
        fragments.fill(lowering, fragment, lowering.expr(0, value.dtype))
        return True


class DisowningF16(Sound):
    def changes(self):
        return {"missing_types": (cm.f16,)}


class Without64Bits(Sound):
    def changes(self):
        return {"missing_types": (cm.f64, cm.i64, cm.u64)}


class WithoutItsAssembler(Sound):
    @hookimpl
    def coopmat_assembler(self):
        raise cm.UnsupportedError("the assembler is not installed")


class InMarkup(seeing("load", _tight)):
    def changes(self):
        row = backend.ROWS[0].model_copy(update={"instruction": MARKUP})
        return {"description": MARKUP, "mma": [row]}


BACK_ENDS = {
    "sound": Sound,
    "without-64-bits": Without64Bits,
    "without-its-assembler": WithoutItsAssembler,
    "in-markup": InMarkup,
    "swapped-lanes": declaring(Role.ACC, _swapped_lanes),
    "swapped-lanes-of-a": declaring(Role.A, _swapped_lanes),
    "swapped-lanes-of-b": declaring(Role.B, _swapped_lanes),
    "k-order": miswriting(ops.Mma, lambda op, text: text.replace("i)[k]", "i)[k ^ 2]")),
    "half-of-k": miswriting(ops.Mma, lambda op, text: text.replace("k < 8", "k < 4")),
    "dropped-c": miswriting(ops.Mma, lambda op, text: assign(op.acc, "0") + text),
    "subtracts": miswriting(ops.Mma, lambda op, text: text.replace("+=", "-=")),
    "unsigned-a": with_a("(uint8_t){}", instruction="mma8.i8"),
    "tf32-for-f32": with_a(
        "BITS(float, uint32_t, BITS(uint32_t, float, {}) & ~8191)", instruction="mma8.f32"
    ),
    "flushes-subnormals": with_a("(__builtin_fabs({0}) < 0x1p-126 ? 0 : {0})"),
    "nan-as-zero": with_a("({0} == {0} ? {0} : 0)"),
    "refuses-a-row": miswriting(ops.Mma, _refuse, instruction="mma8.i8"),
    "bad-source": miswriting(ops.Mma, lambda op, text: "this is not C;"),
    "ignored-stride": seeing("load", _tight),
    "load-past-the-edge": seeing("load", _endless),
    "store-past-the-edge": seeing("store", _endless),
    "transposed-store": seeing("store", lambda b, fragment, view: view.T),
    "ignored-fill": FillingWithZero,
    "missing-barrier": miswriting(ops.Barrier, lambda op, text: "", scope="block"),
    "missing-warp-barrier": miswriting(ops.Barrier, lambda op, text: "", scope="warp"),
    "shuffle-of-own-lane": miswriting(ops.Shuffle, lambda op, _: assign(op.out, at(op.value, "i"))),
    "atomic-gives-zero": miswriting(ops.Atomic, lambda op, text: text + assign(op.out, "0")),
    "shift-wraps": miswriting(
        ops.Compute, lambda op, text: re.sub(r"< 32 \?", "< 999 ?", text), opcode="shl"
    ),
    "min-drops-nan": miswriting(
        ops.Compute, lambda op, text: text.replace("!=", "<"), opcode="min"
    ),
    "unfused-fma": miswriting(
        ops.Compute,
        lambda op, _: assign(op.out, "{} * {} + {}".format(*(at(x, "i") for x in op.args))),
        opcode="fma",
    ),
    "no-saturation": miswriting(
        ops.Compute, lambda op, _: assign(op.out, at(op.args[0], "i")), opcode="convert"
    ),
    "continue-breaks": miswriting(ops.Jump, lambda op, text: "break;", kind="continue"),
    "disowns-f16": DisowningF16,
    "does-nothing": launching(lambda run, arguments, grid: None),
    "one-block": launching(lambda run, arguments, grid: run(arguments, (1, 1, 1), None)),
    "spoils-an-input": launching(_spoil_an_input),
    "binds-once": Sound,  # the fault is its device's
    "crash": miswriting(ops.Atomic, lambda op, text: "*(volatile int *)0 = 1;"),
    "hang": miswriting(ops.Atomic, lambda op, text: "for (;;);"),
    "slow": launching(lambda run, arguments, grid: time.sleep(600)),
}


class Device(device.Device):
    def load(self, compiled):
        run, launch = super().load(compiled), compiled.backend.implementation.launch
        return lambda arguments, grid, stream: launch(run, arguments, grid)


class BindingOnce(Device):
    """Its programs repeat the launch that they were bound for, whatever they are given."""

    def load(self, compiled):
        run = super().load(compiled)
        run.coopmat_bind = lambda arguments, grid, varying: lambda *_: run(arguments, grid, None)
        return run


@hookimpl
def coopmat_backend(name):
    return BACK_ENDS[name](name) if name in BACK_ENDS else None


@hookimpl
def coopmat_device(name):
    kind = BindingOnce if name == "binds-once" else Device
    return kind(name) if name in BACK_ENDS else None
