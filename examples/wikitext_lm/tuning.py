"""Tunes a step's kernels once for all processes, which must compile the same program."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import jax_flashattn as jfa

from . import mesh


def tune(placement: mesh.Placement, function: Callable, *arguments: Any) -> jfa.Tuning:
    """For `placement.lower(function, *arguments)`. Every process must call it, and gets the leader's."""

    # Only the trace sees the mesh. It finds each device's share, and the timing involves no other process.
    def on_mesh(*arguments: Any) -> Any:
        if placement.mesh is None:
            return function(*arguments)
        with jax.sharding.use_abstract_mesh(placement.mesh.abstract_mesh):
            return function(*arguments)

    shapes = [placement.shapes(argument) for argument in arguments]
    if jax.process_count() == 1:
        return jfa.autotune(on_mesh, *shapes)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tuning.json")
        if mesh.is_leader():
            jfa.autotune(on_mesh, *shapes).save(path)
        path.write_bytes(mesh.from_leader(path.read_bytes() if mesh.is_leader() else b""))
        return jfa.Tuning.load(path)
