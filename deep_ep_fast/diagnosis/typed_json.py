"""Builds records from JSON that cannot be trusted, by their type annotations."""

import dataclasses
import typing
from enum import IntEnum
from functools import cache
from types import UnionType
from typing import Any

_LARGEST = 1 << 64

_fields_of = cache(typing.get_type_hints)


def convert(value: Any, kind: Any) -> Any:
    """`value` as a `kind`, with printable strings. Raises ValueError if it does not fit."""
    given = type(value)
    if kind is str and given is str:
        return printable(value)
    if kind in (int, float) and given in (int, kind) and abs(value) < _LARGEST:  # NaN fails this.
        return value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):  # `X | None` is the only union in the records.
        return None if value is None else convert(value, arguments[0])
    if origin is list and given is list:
        return [convert(item, arguments[0]) for item in value]
    if origin is tuple and given is list:
        return tuple(convert(*pair) for pair in zip(value, arguments, strict=True))
    if origin is dict and given is dict:
        return {convert(key, arguments[0]): convert(value[key], arguments[1]) for key in value}
    if origin is None and issubclass(kind, IntEnum) and given is int:
        return kind(value)
    if hasattr(kind, "_fields") and given is list and len(value) <= len(kind._fields):
        return _build(kind, dict(zip(kind._fields, value, strict=False)))
    if dataclasses.is_dataclass(kind) and given is dict:
        return _build(kind, value)
    raise ValueError(f"{ascii(value)[:40]} is no {kind.__name__}")


def printable(text: str) -> str:
    """Escapes what a terminal would obey, newlines apart."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _build(kind: Any, fields: dict[str, Any]) -> Any:
    kinds = _fields_of(kind)
    if unknown := fields.keys() - kinds.keys():
        raise ValueError(f"the field {ascii(min(unknown))[:40]} is unknown")
    try:
        return kind(**{name: convert(value, kinds[name]) for name, value in fields.items()})
    except TypeError:
        raise ValueError(f"{kind.__name__} lacks a field") from None
