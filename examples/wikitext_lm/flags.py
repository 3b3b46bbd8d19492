"""Makes a command line from dataclasses of options, and fills them from it."""

import argparse
import dataclasses
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from jax_flashattn.models import ModelConfig

from .errors import UserError

_Options = TypeVar("_Options")


def flag(default: Any, doc: str, **how: Any) -> Any:
    """A field that is also a flag. `how` goes to `add_argument`; a boolean gets a --no- form by default."""
    if isinstance(default, bool):
        how.setdefault("action", argparse.BooleanOptionalAction)
    return dataclasses.field(default=default, metadata={"flag": {"default": default, "help": doc, **how}})


def derived_flag(doc: str, **how: Any) -> Any:
    """A field whose default depends on other flags. The parser leaves it None, for its caller to fill in."""
    return dataclasses.field(metadata={"flag": {"help": doc, **how}})


def one_of(**switches: tuple[str, str]) -> Any:
    """A field set by switches that exclude each other. Each is given as its name=(value, help)."""
    return dataclasses.field(default=None, metadata={"switches": switches})


def at_least(kind: type, low: float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not low <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"got {text}, expected at least {low}")
        if kind is int and int(text) >= 2**63:
            raise argparse.ArgumentTypeError(f"got {text}, expected less than 2**63")
        return kind(text)

    parse.__name__ = kind.__name__  # For argparse's "invalid int value".
    return parse


def location(text: str) -> str:
    """A path, or a name on the hub. `Path` would take gs://bucket for a local folder named "gs:"."""
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", text):
        raise argparse.ArgumentTypeError(f"got the URL {text}, expected a path on a mounted file system")
    return os.path.expanduser(text)


def path(text: str) -> Path:
    return Path(location(text)).absolute()


class _Help(argparse.HelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = action.nargs != 0 and action.default is not None
        return f"{action.help} (default: %(default)s)" if has_default else action.help or ""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help).")


def make_parser(
    options_class: type, description: str, config_class: type[ModelConfig], config_title: str
) -> argparse.ArgumentParser:
    """A section of flags for each base of `options_class`, under its `title`, and one for the config."""
    parser = _Parser(description=description, formatter_class=_Help, allow_abbrev=False)
    section: Any
    for section in options_class.__bases__:
        group = parser.add_argument_group(section.title)
        for field in dataclasses.fields(section):
            if "flag" in field.metadata:
                group.add_argument(f"--{field.name}", **field.metadata["flag"])
                continue
            add = group.add_mutually_exclusive_group().add_argument
            for name, (value, doc) in field.metadata["switches"].items():
                add(f"--{name}", dest=field.name, action="store_const", const=value, help=doc)

    add = parser.add_argument_group(config_title).add_argument
    for field in dataclasses.fields(config_class):
        kind = type(field.default)
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
        add(f"--{field.name}", **how, help=f"{field.metadata['doc']} (config's default: {field.default})")
    return parser


def to_options(options_class: type[_Options], parsed: argparse.Namespace, **values: Any) -> _Options:
    """Each field comes from `values`, or else from the flag of its name."""
    return options_class(**values_of(options_class, parsed) | values)


def values_of(dataclass: Any, source: object) -> dict[str, Any]:
    """Those attributes of `source` that are fields of `dataclass`."""
    names = (field.name for field in dataclasses.fields(dataclass))
    return {name: getattr(source, name) for name in names if hasattr(source, name)}


def config_fields(config_class: type[ModelConfig], parsed: argparse.Namespace) -> dict[str, Any]:
    """The fields of the config that were given."""
    return {name: value for name, value in values_of(config_class, parsed).items() if value is not None}


def adopt(parser: argparse.ArgumentParser, stored: dict[str, Any]) -> None:
    """Makes a run's stored flags the defaults. Raises ValueError if no command line could have given one."""
    for name, value in stored.items():
        actions = [action for action in parser._actions if action.dest == name]
        if actions and not any(_can_give(action, value) for action in actions):
            raise ValueError(f"the flag {name} cannot be {value!r}")
    parser.set_defaults(**stored)


def _can_give(action: argparse.Action, value: Any) -> bool:
    if value is None:
        return action.default is None
    if action.nargs == 0:
        return value == action.const if isinstance(action.const, str) else isinstance(value, bool)
    try:
        parsed = action.type(str(value)) if callable(action.type) else str(value)
    except (ValueError, argparse.ArgumentTypeError):
        return False
    if isinstance(parsed, str | Path) and not isinstance(value, str):
        return False
    return action.choices is None or parsed in action.choices
