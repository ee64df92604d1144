"""One seeded program runs with and without shortcuts, and must see the same at every call.

It repeats a call until that has a shortcut, changes one or two things, and comes back. So each
change meets the shortcuts of calls that differ from it in nothing else.
"""

import contextlib
import functools
import importlib
import importlib.util
import pickle
import random
import types
from unittest import mock

import numpy as np
import pytest

import coopmat as cm
from coopmat.runtime.shortcuts import table

OFFSET = 1
SLOT = 256  # cells that each operand has to itself, unless it is moved


class Settings:
    factor, terms, by_name, bias, twin, helper = (None,) * 6


settings, other_settings = Settings(), Settings()


def mix(x: cm.Tensor, out: cm.Tensor, by, plus: int = 0, times: cm.Const = 1):
    extra = OFFSET + sum(settings.terms) + settings.by_name["first"] + settings.twin.factor
    # `out` may overlap what is read, so two blocks that both worked would race.
    for i in range(min(len(x), len(out)) if cm.block_id() == 0 else 0):
        value = settings.helper(x[i, 1] * by + plus) * times
        out[i, 0] = value + extra + settings.bias[0] + cm.grid_size(0)


def double(x):
    return x * 2


def square(x):
    return x * x


def shift(x, by=1):
    return x + by


def times(factor):
    return lambda x: x * factor


def biased(bias):
    return lambda x, row, col: x + bias[col] + OFFSET


def read_only(x):
    x.flags.writeable = False
    return x


def retyped(x):
    return x.view(np.int32)


def misaligned(x):
    room = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    room[...] = x
    return room


def spaced(cells, shape, step):
    """Row-major, but for its strides. Two of these have the same flags."""
    return cells[: step * np.prod(shape) : step].reshape(shape)


def plain(cells, shape):
    return spaced(cells, shape, 1)


def transposed(cells, shape):
    turned = (*shape[-1:], *shape[1:-1], *shape[:1])[: len(shape)]
    return plain(cells, turned).swapaxes(0, -1)


def then(change, make=plain):
    return lambda cells, shape: change(make(cells, shape))


COMMON_FORMS = {
    "plain": plain,
    "transposed": transposed,
    "every second": functools.partial(spaced, step=2),
    "every third": functools.partial(spaced, step=3),
    "shifted": lambda cells, shape: plain(cells[1:], shape),
    "shorter": then(lambda x: x[:-1]),
    "empty": then(lambda x: x[:0]),
    "one more axis": then(lambda x: x[..., None]),
    "no axis": lambda cells, shape: cells[0, ...],
    "ours": then(cm.Array.of),
    "our view": then(cm.Array.of, functools.partial(spaced, step=2)),
}
NUMPY_FORMS = COMMON_FORMS | {
    "backwards": then(lambda x: x[::-1]),
    "broadcast": then(lambda x: np.broadcast_to(x[:1], x.shape)),
    "read-only": then(read_only),
    "retyped": then(retyped),
    "swapped bytes": then(lambda x: x.astype(">f4")),
    "misaligned": then(misaligned),
    "pickled": then(lambda x: pickle.loads(pickle.dumps(x))),
    "subclass": then(lambda x: x.view(np.recarray)),
    "masked": then(lambda x: np.ma.masked_array(x, np.ones(x.shape, bool))),
    "list": then(np.ndarray.tolist),
}


def torch_forms(torch):
    return COMMON_FORMS | {
        "broadcast": then(lambda x: x[:1].expand(x.shape)),
        "retyped": then(lambda x: x.view(torch.int32)),
        "parameter": then(torch.nn.Parameter),
        "frozen": then(lambda x: torch.nn.Parameter(x, requires_grad=False)),
        "leaf": then(lambda x: x.detach().requires_grad_()),
        "negated": then(lambda x: x._neg_view()),
        "meta": then(lambda x: x.to("meta")),
        "sparse": then(lambda x: x.to_sparse()),
        "numpy": then(lambda x: x.numpy()),
    }


def torch_modes(torch):
    return [
        contextlib.nullcontext,
        torch.no_grad,
        torch.inference_mode,
        functools.partial(torch.autocast, "cpu"),
        functools.partial(torch.device, "cpu"),
        torch.autograd.forward_ad.dual_level,
    ]


class Program:
    """`choices` has what each thing may be, with its usual value first."""

    def __init__(self, subject, torch=None):
        self.subject, self.torch = subject, torch
        self.kernel = KERNELS.setdefault(subject, cm.kernel(mix))
        self.kernel._shortcuts.clear()
        self.forms = torch_forms(torch) if torch else NUMPY_FORMS
        self.choices = {"mode": torch_modes(torch) if torch else [contextlib.nullcontext]}
        self.choices |= {"offset": [1, 2, 1.0], "environment": [{}, {"COOPMAT_DEVICE": "none"}]}
        arrays, options = SUBJECTS[subject]
        for slot, name in enumerate(arrays):
            self.choices[name] = list(self.forms)
            self.choices[f"{name} at"] = [slot * SLOT, 0, 5, SLOT]
        self.choices |= options

    def run(self, seed, changes):
        draw = random.Random(seed)
        usual = {name: values[0] for name, values in self.choices.items()}
        every = [(name, x) for name, values in self.choices.items() for x in values[1:]]
        base = usual
        for change in draw.sample(every, min(changes, len(every))):
            changed = base | dict([change, *draw.sample(every, draw.random() < 0.2)])
            for chosen in [base] * 4 + [changed] * draw.choice([1, 1, 5]):
                yield self.call(types.SimpleNamespace(**chosen), draw.getrandbits(32)), chosen
            base = draw.choices([usual, base, changed], [4, 1, 1])[0]

    def call(self, chosen, seed):
        """All that the caller can see of it."""
        memory = np.random.default_rng(seed).integers(1, 5, 5 * SLOT).astype(np.float32)
        cells = self.torch.from_numpy(memory) if self.torch else memory
        arrays = {
            name: self.forms[getattr(chosen, name)](cells[getattr(chosen, f"{name} at") :], shape)
            for name, shape in SUBJECTS[self.subject][0].items()
        }
        with (
            mock.patch.dict(globals(), OFFSET=chosen.offset),
            pytest.MonkeyPatch.context() as patch,
            chosen.mode(),
        ):
            for variable in chosen.environment.items():
                patch.setenv(*variable)
            try:
                result = getattr(self, self.subject)(chosen, **arrays)
            except Exception as error:
                result = error
        out, told_autograd = arrays.get("out"), bool(self.torch and cells._version)
        return seen(result), result is out, seen(out), seen(memory), told_autograd

    def launch(self, chosen, x, out, bias):
        settings.terms, settings.by_name = chosen.terms, {"first": chosen.first}
        settings.helper, settings.bias, settings.factor = chosen.helper, bias, chosen.factor
        other_settings.factor, settings.twin = 7, settings if chosen.twin else other_settings
        keywords = {name: getattr(chosen, name) for name in chosen.keywords}
        return self.kernel.launch(x, out, chosen.by, grid=chosen.grid, **keywords)

    def matmul(self, chosen, a, b, c, out, bias):
        options = {name: getattr(chosen, name) for name in ("alpha", "beta", "out_dtype")}
        given = {name: x for name, x in (("c", c), ("out", out)) if name in chosen.given}
        return cm.matmul(a, b, epilogue=chosen.epilogue(bias), **given, **options)

    def operator(self, chosen, a, b, c):
        matmul = importlib.import_module("coopmat.torch").matmul
        return matmul(a, b, c=c if chosen.has_c else None, alpha=chosen.alpha, beta=chosen.beta)

    def attention(self, chosen, q, k, out):
        lengths = chosen.lengths and np.array(chosen.lengths)
        if self.torch and chosen.lengths:
            lengths = self.torch.from_numpy(lengths)
        options = {name: getattr(chosen, name) for name in ("causal", "scale", "return_lse")}
        return cm.attention(q, k, k, kv_lengths=lengths, out=out, **options)


FACTORS = [0.5, -1.25, 1, 1.0, 0, 0.0, -0.0, 3, True, np.float32(0.5), 1e300, np.inf, 1j]
KERNELS = {}
SUBJECTS = {
    "launch": (
        {"x": (4, 4), "out": (4, 4), "bias": (2,)},
        {
            "by": [2.0, -0.5, 3, 2**40, 2**70, True, np.float32(3), np.int64(2), "2", None],
            "plus": [3, -4, 2**31, 1.5],
            "times": [2, 3, 2.0, -0.0, 0.0],
            "keywords": [("plus", "times"), ("times", "plus"), ("plus",), ("times",), ()],
            "grid": [2, 1, 0, (2, 1), [2], 2.0, -1],
            "terms": [[1, 2], [1, 3], [1, 2, 3], (1, 2)],
            "first": [1, 2],
            "factor": [1, 2],
            "twin": [True, False],
            "helper": [double, square, shift, functools.partial(shift, by=3), times(3), times(4)],
        },
    ),
    "matmul": (
        {"a": (4, 4), "b": (4, 4), "c": (4, 4), "out": (4, 4), "bias": (4,)},
        {
            "given": [("c", "out"), ("c",), ("out",), ()],
            "alpha": FACTORS,
            "beta": FACTORS,
            "out_dtype": [None, np.float32, np.float64, "nothing"],
            "epilogue": [biased, lambda _: None, lambda _: times(2), lambda _: times(3)],
        },
    ),
    "operator": (
        {"a": (4, 4), "b": (4, 4), "c": (4, 4)},
        {"has_c": [True, False], "alpha": FACTORS, "beta": FACTORS},
    ),
    "attention": (
        {"q": (2, 1, 2, 16), "k": (2, 1, 2, 16), "out": (2, 1, 2, 16)},
        {
            "lengths": [[2, 1], [0, 2], [3, 1], [-1, 1], [1], None],
            "causal": [False, True, 1, "top_left"],
            "scale": [None, 0.5, 0.25, np.nan],
            "return_lse": [False, True],
        },
    ),
}


def seen(item):
    if isinstance(item, Exception):
        return type(item), str(item).splitlines()[0]  # only a first trace knows the line
    if isinstance(item, tuple):
        return tuple(map(seen, item))
    if hasattr(item, "requires_grad"):
        if item.is_meta or item.is_sparse:
            return item.shape
        values = item.detach().resolve_neg().numpy()
        return type(item), item.requires_grad, item.is_inference(), seen(values)
    values = np.asarray(item)
    return type(item), values.shape, values.dtype, item is None or values.tobytes()


def compare(subject, seed, changes, torch=None):
    with mock.patch.object(table.Shortcuts, "learn"):
        expected = [outcome for outcome, _ in Program(subject, torch).run(seed, changes)]

    with mock.patch.object(table, "_PAUSE", 0):
        for (outcome, chosen), wanted in zip(Program(subject, torch).run(seed, changes), expected):
            assert outcome == wanted, chosen


def test_launches_give_what_the_long_way_gives():
    compare("launch", seed=1, changes=1000)


@pytest.mark.slow
@pytest.mark.parametrize("subject", ["matmul", "attention"])
def test_library_calls_give_what_the_long_way_gives(subject):
    compare(subject, seed=1, changes=20)


@pytest.mark.slow
@pytest.mark.parametrize(("subject", "changes"), [("launch", 1000), ("operator", 30)])
def test_calls_with_tensors_give_what_the_long_way_gives(need, subject, changes):
    need(importlib.util.find_spec("torch"), "torch")

    compare(subject, seed=1, changes=changes, torch=importlib.import_module("torch"))
