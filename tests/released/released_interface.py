"""Describes the public interface as JSON, and says where a later one would break an earlier one's users."""

import argparse
import dataclasses
import importlib
import inspect
import operator
import pkgutil
from pathlib import Path
from unittest import mock

import jax
from flax import linen
from released_support import EXAMPLES, run_script

import jax_flashattn
from wikitext_lm.options import CACHE

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
NAMED = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")

# A flag with no list of choices is described by which of these it takes.
SAMPLES = ("0", "1", "2", "0.5", "text")


def describe():
    """An entry for each export, each public member of a class, each script and each flag."""
    names = (module.name for module in pkgutil.iter_modules(jax_flashattn.__path__, "jax_flashattn."))
    entries = {}
    for module in [jax_flashattn, *(importlib.import_module(name) for name in names if "._" not in name)]:
        for name in module.__all__:
            entries |= describe_object(f"{module.__name__}.{name}", getattr(module, name))
    for script in sorted(EXAMPLES.glob("*.py")):
        entries |= describe_parser(script.name, _parser_of(script))
    return entries


def describe_object(name, x):
    if isinstance(x, property):
        return {name: {}}
    if not callable(x):
        return {name: {"value": _text(x)}}
    if not inspect.isclass(x):
        return {name: {"parameters": _parameters(x)}}

    # What a class inherits from Flax changes with Flax's version, so only the base is recorded.
    ours = [cls for cls in x.__mro__ if cls.__module__.split(".")[0] == x.__module__.split(".")[0]]
    bases = {base for cls in ours for base in cls.__bases__ if base.__name__[0] != "_"}
    inherited = {name for base in bases - set(ours) for name in getattr(base, "__dataclass_fields__", ())}
    if issubclass(x, linen.Module):
        inherited |= {"parent", "name", "scope"}
    parameters = [p for p in _parameters(x.__init__)[1:] if p[0] not in inherited]
    entries = {name: {"parameters": parameters, "bases": sorted(base.__name__ for base in bases)}}

    fields = {field.name for field in dataclasses.fields(x)} if dataclasses.is_dataclass(x) else set()
    members = {member for cls in ours for member in vars(cls) if member[0] != "_" or member == "__call__"}
    for member in sorted(members - fields - inherited):
        entries |= describe_object(f"{name}.{member}", getattr(x, member))
    return entries


def describe_parser(script, parser):
    entries = {script: {"required": [action.dest for action in parser._actions if action.required]}}
    for action in parser._actions:
        entry = {"default": _text(action.default), "nargs": action.nargs, "const": _text(action.const)}
        if action.nargs != 0:
            entry["takes"] = [x for x in map(str, action.choices or SAMPLES) if _takes(action, x)]
        entries |= {f"{script} {flag}": entry for flag in action.option_strings if action.dest != "help"}
    return entries


def breaks(released, current):
    """A line for each difference between two descriptions that is more than a compatible addition."""
    found = [f"{name} is gone" for name in released if name not in current]
    for name in released.keys() & current.keys():
        for key, old in released[name].items():
            new = current[name].get(key)
            compatible = _COMPATIBLE.get(key, operator.eq) if key in current[name] else operator.eq
            if not compatible(old, new):
                found.append(f"{name}: {key} was {old}, and is {new}")
    return sorted(found)


def _takes_every_call(old, new):
    """Whether each call that fitted the parameters `old` means the same to `new`."""
    by_name, by_position = {p[0]: p for p in new if p[1] in NAMED}, [p for p in new if p[1] in POSITIONAL]
    successors = []
    for index, (name, kind, default) in enumerate(old):
        if kind in VARIADIC:
            if kind not in [p[1] for p in new] or (kind == "VAR_POSITIONAL" and len(by_position) != index):
                return False
            continue
        successor = by_name.get(name) if kind in NAMED else dict(enumerate(by_position)).get(index)
        if successor is None or default not in (None, successor[2]):
            return False
        if kind in POSITIONAL and by_position[index : index + 1] != [successor]:
            return False
        successors.append(successor)
    return all(p in successors or p[1] in VARIADIC or p[2] is not None for p in new)


_COMPATIBLE = {
    "parameters": _takes_every_call,
    "bases": lambda old, new: set(old) <= set(new),
    "takes": lambda old, new: set(old) <= set(new),
    "required": lambda old, new: set(old) >= set(new),
}


def _parameters(function):
    """[name, kind, default] of each; the default is None if there is none, and "None" if it is None."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _text(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _text(value):
    """The same on every machine and version of JAX."""
    if isinstance(value, Path):
        return str(value).replace(str(CACHE.parent), "$XDG_CACHE_HOME")
    if isinstance(value, jax.P):
        return f"P{tuple(value)}"
    return getattr(value, "__name__", None) or repr(value)


def _takes(action, text):
    try:
        (action.type or str)(text)
    except (ValueError, argparse.ArgumentTypeError):
        return False
    return True


class _Parsing(BaseException):
    """Stops a script as it starts to parse its flags."""


def _parser_of(script):
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse,
        mock.patch.object(jax, "default_backend", return_value="cpu"),  # Some defaults follow the device.
    ):
        parse.side_effect = _Parsing
        try:
            run_script(script.name)
        except _Parsing:
            return parse.call_args.args[0]
    return argparse.ArgumentParser()
