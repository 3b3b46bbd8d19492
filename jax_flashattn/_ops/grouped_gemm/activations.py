"""The activations of the grouped product."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

Activation = Literal["relu", "gelu", "silu", "swiglu", "geglu"] | None


def _gated(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    gate, value = jnp.split(x, 2, axis=-1)
    return function(gate) * value


ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "silu": jax.nn.silu,
    "swiglu": functools.partial(_gated, jax.nn.silu),
    "geglu": functools.partial(_gated, jax.nn.gelu),
}
GATED = ("swiglu", "geglu")  # They halve the columns.
FUSED = (None, "relu", "gelu", "silu", "swiglu")  # The kernels' epilogues have them.


def check_activation(activation: object) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(f"activation is {activation!r}; expected one of {', '.join(map(repr, ACTIVATIONS))}")
