"""Runs each command line that it is given, `script.py --flag ...`, until the script's parser has read it.

It is a process of its own, since importing a script may change the environment and JAX's settings.
"""

import argparse
import importlib.machinery
import pathlib
import runpy
import shlex
import sys
from unittest import mock

# The benchmarks import these, and the tests do not install them.
PEERS = ("fla", "tokamax", "torch")


class StandInPeers:
    """An import hook, asked after all others."""

    def find_spec(self, name, *_):
        if name.partition(".")[0] in PEERS:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[])

    def exec_module(self, module):
        pass


class Parsed(BaseException):
    """Stops a script. Its argument is the words that the parser did not know."""


def parses(command):
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(*args, **kwargs):
        raise Parsed(parse(*args, **kwargs)[1])

    words = shlex.split(command)
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", parse_and_stop),
        mock.patch.multiple(sys, argv=words, path=[str(pathlib.Path(words[0]).parent.absolute()), *sys.path]),
    ):
        try:
            runpy.run_path(words[0], run_name="__main__")
        except Parsed as parsed:
            return not parsed.args[0]
        except SystemExit as stop:
            return "--help" in words and not stop.code
    return False


if __name__ == "__main__":
    sys.meta_path.append(StandInPeers())
    for command in sys.argv[1:]:
        if not parses(command):
            print(f"refused: {command}")
