"""What all ops have: traits, a place in the source, and perhaps regions of further ops."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import GetPydanticSchema, TypeAdapter
from pydantic_core import core_schema, to_json

from coopmat.errors import Location
from coopmat.ir.node import node

if TYPE_CHECKING:
    from coopmat.ir.ops import AnyOp


@dataclasses.dataclass(frozen=True, slots=True)
class Traits:
    """All that a pass needs to know about a kind of op. Names are those of its fields."""

    results: tuple[str, ...] = ()  # what it defines for the ops that follow
    binds: tuple[str, ...] = ()  # what it defines for its own regions
    writes: tuple[str, ...] = ()  # the variables, memory and fragments that it changes
    regions: tuple[str, ...] = ()
    removable: bool = False  # it may go if nothing uses what it defines or writes
    orders_memory: bool = False  # after it, memory may read differently
    lowered: bool = True  # emitters see it


@node
class BaseOp:
    traits: ClassVar[Traits] = Traits()
    location: Location | None = field(default=None, kw_only=True, compare=False)


@functools.cache
def _stored_ops() -> TypeAdapter[tuple[AnyOp, ...]]:
    from coopmat.ir.ops import Op  # which is made of the classes that have regions

    return TypeAdapter(tuple[Op, ...])


def _region_schema(*_: Any) -> core_schema.CoreSchema:
    # A region's ops were checked as they were made. Only JSON needs the schema of the whole union,
    # and building that into every op that has a region would double the first compilation's time.
    return core_schema.json_or_python_schema(
        core_schema.no_info_plain_validator_function(
            lambda stored: _stored_ops().validate_json(to_json(stored))
        ),
        core_schema.is_instance_schema(tuple),
        serialization=core_schema.plain_serializer_function_ser_schema(
            lambda region: _stored_ops().dump_python(region, mode="json")
        ),
    )


if TYPE_CHECKING:
    Region = tuple[AnyOp, ...]
else:
    Region = Annotated[tuple, GetPydanticSchema(_region_schema)]
