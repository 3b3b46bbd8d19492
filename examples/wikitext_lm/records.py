"""Reads the JSON files that describe a checkpoint, a run or a token cache."""

import json
import reprlib
from pathlib import Path
from typing import Any, get_args, get_origin

from .errors import UserError


def read(path: Path, newest_version: int, fields: dict[str, Any]) -> dict[str, Any]:
    """The object in `path`, which must have `fields`, a type for each name. Damage raises ValueError."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} cannot be read: {error}") from error
    if not isinstance(record, dict):
        raise ValueError(f"{path.name} holds {reprlib.repr(record)}; expected an object")
    version = record.get("format_version")
    if type(version) is int and version > newest_version:
        raise UserError(
            f"{path}: format_version is {version}; expected at most {newest_version}. Upgrade jax-flashattn."
        )
    if version not in range(1, newest_version + 1):
        raise UserError(
            f"{path}: format_version is {reprlib.repr(version)}; expected a positive integer, such as "
            f"{newest_version}."
        )
    for name, kind in fields.items():
        if name not in record:
            raise ValueError(f"{path.name} has no {name}")
        if not _is_a(record[name], kind):
            expected = kind if get_origin(kind) else kind.__name__
            raise ValueError(f"{path.name}: {name} is {reprlib.repr(record[name])}; expected {expected}")
    return record


def _is_a(value: Any, kind: Any) -> bool:
    """Every integer in these files is a count or an index."""
    if get_origin(kind) is list:
        return isinstance(value, list) and all(_is_a(x, get_args(kind)[0]) for x in value)
    if get_origin(kind) is dict:
        return isinstance(value, dict) and all(_is_a(x, get_args(kind)[1]) for x in value.values())
    if kind is int:
        return type(value) is int and 0 <= value < 2**63
    return kind is Any or type(value) is kind or (kind is float and _is_a(value, int))
