"""Writes the API reference from the source's signatures, docstrings and comments on fields.

It reads the source and imports only `coopmat`. So it needs no torch, and does not depend on how a
version of Python prints types.
"""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from page_parts import anchor, table

import coopmat as cm

CORE = Path(cm.__file__).parents[1]
WIDTH = 92

# The names in `coopmat`, by the modules that define them.
TOPICS = {
    "Library calls": "ops.matmul ops.attention ops.quantize ops.quantized",
    "Kernels": "runtime.kernel language.signature language.tensor runtime.compiled sim.profile",
    "Tuning": "ops.tuned capability.schedule",
    "Devices and arrays": "runtime.devices runtime.device runtime.array",
    "Fragments": "layout.shape language.fragment language.product",
    "Loops and blocks": "language.loops",
    "Rows and columns": "language.tile",
    "Threads and shared memory": "language.threads",
    "Numbers and vectors": "language.math language.scalars",
    "Targets and instructions": "plugin.manager capability.target capability.mma",
    "Layouts": "layout.linear language.manual",
    "Element types": "dtypes",
    "Errors": "errors",
}

# These classes have other members too, which are for core and plugins. The rest show all of theirs.
MEMBERS = {
    "Array": "shape strides dtype device ndim size T numpy",
    "Compiled": "source binary report notes shared_bytes lowered",
    "Device": "name target evidence description synchronize empty array",
    "DType": "name bits itemsize is_float is_integer max min tiny numpy holds",
    "Fragment": "empty full load reload role dtype shape like fill assign copy map",
    "Kernel": "launch compile",
    "Layout": "lane_bases element_bases opaque lanes elements_per_lane shape position cells",
    "Quantized": "format data scales global_scale from_parts shape ndim block T mT dequantize",
    "Target": "name description lanes mma group_mma shared_bytes max_threads max_grid "
    "missing_types flushes_subnormals find_mma",
    "Tensor": "shape strides dtype ndim T as_matrix",
    "pipeline": "",
    "tiles": "",
}


class Undocumented(Exception):
    """Something public cannot be put on the page."""


@dataclass(frozen=True)
class Definition:
    module: str
    node: ast.stmt


@functools.cache
def _source(module: str) -> str:
    path = CORE.joinpath(*module.split("."))
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")


@functools.cache
def _tree(module: str) -> ast.Module:
    return ast.parse(_source(module))


def _bound_by(node: ast.stmt) -> list[str]:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.AnnAssign(target=target) | ast.Assign(targets=[target]):
            parts = target.elts if isinstance(target, ast.Tuple) else [target]
            return [part.id for part in parts if isinstance(part, ast.Name)]
    return []


def _find(module: str, name: str) -> Definition | None:
    """Follows imports to where `name` is defined. None means that it is a module."""
    for node in reversed(_tree(module).body):
        if name in _bound_by(node):
            return Definition(module, node)
        if isinstance(node, ast.ImportFrom) and node.module:
            for alias in node.names:
                if name == (alias.asname or alias.name):
                    return _find(node.module, alias.name)
    return None


def _exports(module: str) -> dict[str, Definition | None]:
    listed = _find(module, "__all__")
    assert listed and isinstance(listed.node, ast.Assign)
    return {name: _find(module, name) for name in ast.literal_eval(listed.node.value)}


def _in_order(module: str) -> list[tuple[str, Definition]]:
    found = [(name, definition) for name, definition in _exports(module).items() if definition]
    return sorted(found, key=lambda item: (item[1].module, item[1].node.lineno))


def _required(name: str, doc: str | None) -> str:
    if not doc:
        raise Undocumented(f"{name} is public and has no docstring")
    return doc


def _parameter(argument: ast.arg, default: ast.expr | None = None, star: str = "") -> str:
    kind = ast.unparse(argument.annotation) if argument.annotation else "Any"
    named = star + argument.arg + (f": {kind}" if kind != "Any" else "")
    equals = " = " if kind != "Any" else "="
    return named + (equals + ast.unparse(default) if default else "")


def _signature(name: str, function: ast.FunctionDef) -> str:
    """As an indented block. `self`, and the annotation `Any`, would say nothing."""
    given = function.args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    parts = [_parameter(x, d) for x, d in zip(positional, defaults) if x.arg not in ("self", "cls")]
    if given.vararg or given.kwonlyargs:
        parts.append(_parameter(given.vararg, star="*") if given.vararg else "*")
    parts += map(_parameter, given.kwonlyargs, given.kw_defaults)
    if given.kwarg:
        parts.append(_parameter(given.kwarg, star="**"))
    result = ast.unparse(function.returns) if function.returns else "Any"
    end = ")" if result in ("Any", "None") else f") -> {result}"
    # Lines break only between parameters.
    text = ", ".join(part.replace(" ", "\0") for part in parts) + end.replace(" ", "\0")
    lines = textwrap.wrap(f"{name}({text}", WIDTH, subsequent_indent="    ", break_long_words=False)
    return textwrap.indent("\n".join(lines).replace("\0", " "), "    ")


def _remark(module: str, field: ast.stmt) -> str:
    """The comments above a field and after it."""
    lines = _source(module).splitlines()
    before = reversed(lines[: field.lineno - 1])
    above = list(itertools.takewhile(lambda line: line.lstrip().startswith("#"), before))
    comments = [line.partition("# ")[2] for line in (*above[::-1], lines[field.lineno - 1])]
    return " ".join(filter(None, comments))


def _is_property(function: ast.FunctionDef) -> bool:
    return any(re.search("property|MadeOnce", ast.unparse(x)) for x in function.decorator_list)


def _class(name: str, module: str, node: ast.ClassDef) -> Iterator[str]:
    body = {bound: item for item in node.body for bound in _bound_by(item)}
    public = [member for member in body if not member.startswith("_") and member != "model_config"]
    shown = MEMBERS[node.name].split() if node.name in MEMBERS else public
    if gone := [member for member in shown if member not in body]:
        raise Undocumented(f"{name} has no {gone[0]}: mend MEMBERS in {Path(__file__).name}")

    # Nobody calls a class whose members are hidden, unless it has none to show.
    if isinstance(init := body.get("__init__"), ast.FunctionDef) and not MEMBERS.get(node.name):
        yield _signature(name, init)
    yield _required(name, ast.get_docstring(node))

    attributes, methods = [], []
    for member in shown:
        match item := body[member]:
            case ast.AnnAssign(annotation=kind, value=value):
                default = f" = {ast.unparse(value)}" if value else ""
                kinds = ast.unparse(kind) + default * ("field(" not in default)
                attributes.append([f"`{member}`", f"`{kinds}`", _remark(module, item)])
            case ast.Assign():
                attributes.append([f"`{member}`", "", _remark(module, item)])
            case ast.FunctionDef(returns=result):
                doc = _required(f"{name}.{member}", ast.get_docstring(item))
                if result and _is_property(item):
                    attributes.append([f"`{member}`", f"`{ast.unparse(result)}`", doc])
                else:
                    methods += [f"#### {node.name}.{member}", _signature(member, item), doc]
    if any(remark for *_, remark in attributes):
        yield table(["attribute", "type", "meaning"], attributes)
    elif attributes:
        yield f"It has {', '.join(member for member, *_ in attributes)}."
    yield from methods


def _function(name: str, function: Callable[..., object]) -> Iterator[str]:
    [node] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(node, ast.FunctionDef)
    yield _signature(name, node)
    yield _required(name, inspect.getdoc(function))


def _title(name: str, definition: Definition) -> str:
    """Links ignore case, so `cm.Kernel` and `cm.kernel` need more to tell them apart."""
    is_class = isinstance(definition.node, ast.ClassDef) and not name.islower()
    return f"class {name}" if is_class else name


def _entry(name: str, definition: Definition) -> Iterator[str]:
    yield f"### {_title(name, definition)}"
    match node := definition.node:
        case ast.FunctionDef():
            yield _signature(name, node)
            yield _required(name, ast.get_docstring(node))
            if compile := getattr(getattr(cm, name.removeprefix("cm."), None), "compile", None):
                yield from _function(f"{name}.compile", compile)
        case ast.ClassDef():
            yield from _class(name, definition.module, node)
        case ast.AnnAssign():
            yield _required(name, _text_after(definition))
        case _:
            yield from _function(name, getattr(cm, name.removeprefix("cm.")))


def _text_after(definition: Definition) -> str | None:
    """A variable's docstring is the string that follows it."""
    body = _tree(definition.module).body
    return ast.get_docstring(ast.Module(body[body.index(definition.node) + 1 :], []))


def _element_types(names: list[str]) -> str:
    rows = []
    for name in names:
        dtype = getattr(cm, name)
        digits = f"{dtype.exponent_bits}, {dtype.fraction_bits}" if dtype.is_float else ""
        largest = f"{dtype.max:.6g}" if dtype.is_float else f"{dtype.max:,}"
        rows.append([f"`cm.{name}`", dtype.bits, digits, largest, f"`{dtype.numpy_name}`"])
    return table(["type", "bits", "exponent, fraction", "largest", "in NumPy or ml_dtypes"], rows)


def _briefly(module: str) -> str:
    rows = []
    for name, found in _exports(module).items():
        if found is None:
            doc = ast.get_docstring(_tree(_module_named(module, name)))
        elif isinstance(found.node, ast.FunctionDef | ast.ClassDef):
            doc = ast.get_docstring(found.node)
        else:
            doc = _remark(found.module, found.node)
        rows.append([f"`{name}`", _required(f"{module}.{name}", doc).partition("\n\n")[0]])
    return table(["name", "what it is"], rows)


def _module_named(importer: str, name: str) -> str:
    return next(
        f"{node.module}.{alias.name}"
        for node in _tree(importer).body
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if name == (alias.asname or alias.name)
    )


def page() -> Iterator[str]:
    """Its paragraphs."""
    left = dict(_in_order("coopmat"))
    types = [name for name in left if isinstance(getattr(cm, name), cm.DType)]
    left = {name: definition for name, definition in left.items() if name not in types}
    sections: dict[str, dict[str, Definition]] = {}
    for topic, modules in TOPICS.items():
        sections[topic] = {
            f"cm.{name}": left.pop(name)
            for module in modules.split()
            for name in list(left)
            if left[name].module == f"coopmat.{module}"
        }
    if left:
        raise Undocumented(f"cm.{min(left)} has no topic: mend TOPICS in {Path(__file__).name}")
    for module in ("coopmat.testing", "coopmat.torch"):
        sections[module] = {f"{module}.{name}": found for name, found in _in_order(module)}
    sections["coopmat.sdk"] = {}

    yield "# API reference"
    yield (
        "`cm` is `coopmat`, and an `Expr` is a number or vector that is known only at run time.\n"
        "`make docs` writes this page from the source's docstrings."
    )
    index = []
    for topic, entries in sections.items():
        links = [f"[{x.rpartition('.')[2]}]({anchor(_title(x, entries[x]))})" for x in entries]
        index.append([f"[{topic}]({anchor(topic)})", ", ".join(links) or "for plugins"])
    yield table(["topic", "names"], index)

    for topic, entries in sections.items():
        yield f"## {topic}"
        if topic.startswith("coopmat."):
            yield _required(topic, ast.get_docstring(_tree(topic)))
        if topic == "Element types":
            yield _element_types(types)
        for name, definition in entries.items():
            yield from _entry(name, definition)
    yield _briefly("coopmat.sdk")
