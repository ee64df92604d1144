"""The frozen, slotted dataclasses of which IR is made. pydantic checks every one as it is built.

`pydantic.dataclasses` would do the same, but each of its classes gets a schema of all that it can
hold, however deep, and building those takes ten times as long as tracing a matmul. A node's parts
were checked as they were made, so here they need only be of the right class. JSON, which has no
such parts, gets the whole schema: see `Kernel.from_json`.
"""

import dataclasses
import functools
import operator
import sys
import types
import typing
from typing import Any, Literal, TypeVar, dataclass_transform

from pydantic import ConfigDict, TypeAdapter
from pydantic_core import ArgsKwargs, CoreSchema, SchemaValidator, core_schema

T = TypeVar("T")

_PLAIN: dict[Any, CoreSchema] = {
    bool: core_schema.bool_schema(),
    int: core_schema.int_schema(),
    str: core_schema.str_schema(),
}


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def node(cls: type[T]) -> type[T]:
    # `dataclass` compiles each method anew for each class, which was a sixth of `import coopmat`.
    shared_only = dataclasses.dataclass(frozen=True, slots=True, init=False, repr=False, eq=False)
    cls.__doc__ = cls.__doc__ or cls.__name__
    made: Any = shared_only(cls)
    fields = dataclasses.fields(made)
    compared = operator.attrgetter("__class__", *(f.name for f in fields if f.compare))
    validate = None

    def initialise(self: T, /, *args: Any, **kwargs: Any) -> None:
        nonlocal validate
        validate = validate or _validator(made).validate_python  # a field may refer forward
        validate(ArgsKwargs(args, kwargs), self_instance=self)

    def equals(self: T, other: object) -> bool:
        return self is other or (type(other) is made and compared(self) == compared(other))

    made.__init__, made.__eq__, made.__repr__ = initialise, equals, _text
    if "__hash__" not in vars(made):
        made.__hash__ = lambda self: hash(compared(self))
    made.__pydantic_config__ = ConfigDict(extra="forbid")
    return typing.cast(type[T], made)


def _text(item: Any) -> str:
    fields = (f"{field.name}={getattr(item, field.name)!r}" for field in dataclasses.fields(item))
    return f"{type(item).__name__}({', '.join(fields)})"


def _validator(cls: Any) -> SchemaValidator:
    fields = []
    for field in sorted(dataclasses.fields(cls), key=lambda field: field.kw_only is True):
        owner = next(base for base in cls.__mro__ if field.name in base.__annotations__)
        schema = _annotated(owner.__module__, str(field.type))
        if field.default is not dataclasses.MISSING:
            schema = core_schema.with_default_schema(schema, default=field.default)
        elif field.default_factory is not dataclasses.MISSING:
            schema = core_schema.with_default_schema(schema, default_factory=field.default_factory)
        fields.append(core_schema.dataclass_field(field.name, schema, kw_only=bool(field.kw_only)))
    arguments = core_schema.dataclass_args_schema(cls.__name__, fields, extra_behavior="forbid")
    names = [field["name"] for field in fields]
    return SchemaValidator(core_schema.dataclass_schema(cls, arguments, names, slots=True))


@functools.cache
def _annotated(module: str, annotation: str) -> CoreSchema:
    """The modules that define nodes keep their annotations as text."""
    return _schema(eval(annotation, vars(sys.modules[module])))


@functools.cache
def _schema(hint: Any) -> CoreSchema:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint in _PLAIN:
        return _PLAIN[hint]
    if origin is Literal:
        return core_schema.literal_schema(list(parts))
    if origin is tuple:
        items = [_schema(part) for part in parts if part is not ...]
        return core_schema.tuple_schema(items, variadic_item_index=0 if ... in parts else None)
    if origin in (types.UnionType, typing.Union):
        if all(isinstance(part, type) and part not in _PLAIN for part in parts):
            return core_schema.is_instance_schema(parts, cls_repr=str(hint))
        return core_schema.union_schema(list(map(_schema, parts)))
    if origin is None and not issubclass(hint, float | bytes | str):
        return core_schema.is_instance_schema(hint)
    return TypeAdapter(hint).core_schema
