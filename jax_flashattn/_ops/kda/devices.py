"""A sequence split over devices, each of which holds one piece of it, in the order of the mesh axis.

A piece takes its incoming state S to M S + Z. Each device makes M and Z, gathers all devices', and chains
those before its own. So the traffic is two matrices a head, whatever the length. Going back, a piece takes
the gradient dS' to M^T dS' + dZ, and each device chains those after its own.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from ..._core import Arrays
from ..._core.tuning import current as current_tuning
from . import portable, primitives


def check_axis(axis_name: Hashable) -> None:
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name is {axis_name!r}; expected an axis of an enclosing jax.shard_map"
        ) from None


def from_device_before(x: jax.Array, axis_name: Hashable) -> jax.Array:
    """The first device gets the last one's."""
    devices = jax.lax.axis_size(axis_name)
    return jax.lax.ppermute(x, axis_name, [(i, (i + 1) % devices) for i in range(devices)])


def halo(x: jax.Array, count: int, axis_name: Hashable) -> jax.Array:
    """The `count` tokens before this device's x [B, T, ...]. Any before the first token are arbitrary."""
    shards, tail = [x[:, :0]], x[:, max(x.shape[1] - count, 0) :]
    for _ in range(
        -(-count // max(x.shape[1], 1))
    ):  # More than once only if a shard is shorter than `count`.
        tail = from_device_before(tail, axis_name)
        shards.insert(0, tail)
    tokens = jnp.concatenate(shards, 1)
    return tokens[:, tokens.shape[1] - count :]


def only_on(device: int, x: jax.Array, axis_name: Hashable) -> jax.Array:
    """`x` on that device, which may count from the end, and 0 on the others."""
    return jnp.where(jax.lax.axis_index(axis_name) == device % jax.lax.axis_size(axis_name), x, 0)


def portable_forward(inputs: Arrays, axis_name: Hashable, **params: Any) -> Arrays:
    """For JAX to differentiate. `initial_state` is added to what the devices before leave."""
    return portable.forward(
        _with_true_state(inputs, portable.summary(inputs, **params), axis_name)[0], **params
    )


def forward(inputs: Arrays, axis_name: Hashable, **params: Any) -> Arrays:
    """The same through the primitives. Its gradient takes a summary and one backward pass, not two."""
    return _forward(inputs, axis_name, tuple({**params, "tuning": current_tuning.value}.items()))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _forward(inputs: Arrays, axis_name: Hashable, params: Any) -> Arrays:
    return _forward_and_kept(inputs, axis_name, params)[0]


def _forward_and_kept(inputs: Arrays, axis_name: Hashable, params: Any) -> tuple[Arrays, Any]:
    inputs, transitions = _with_true_state(inputs, primitives.summary(inputs, **dict(params)), axis_name)
    return primitives.forward(inputs, **dict(params)), (inputs, transitions)


def _backward(axis_name: Hashable, params: Any, kept: Any, cotangents: Arrays) -> tuple[Arrays]:
    inputs, transitions = kept
    arrays = {**inputs, **{f"d_{name}": x for name, x in cotangents.items()}}
    summary = primitives.reverse_summary(arrays, **dict(params))["d_initial_state"]
    after = jax.lax.axis_size(axis_name) - 1 - jax.lax.axis_index(axis_name)
    arrays["d_final_state"] += _chain(
        transitions[::-1].mT, jax.lax.all_gather(summary, axis_name)[::-1], after
    )
    gradients = primitives.backward(arrays, **dict(params))
    return ({name: gradients[f"d_{name}"] for name in inputs},)


_forward.defvjp(_forward_and_kept, _backward)


def _with_true_state(inputs: Arrays, summary: Arrays, axis_name: Hashable) -> tuple[Arrays, jax.Array]:
    """The inputs with the state that reaches this device, and all devices' M."""
    transitions, states = jax.lax.all_gather((summary["transition"], summary["final_state"]), axis_name)
    state = inputs["initial_state"] + _chain(transitions, states, jax.lax.axis_index(axis_name))
    return {**inputs, "initial_state": state}, transitions


def _chain(transitions: jax.Array, summaries: jax.Array, count: jax.Array) -> jax.Array:
    """What the first `count` pieces leave."""

    def step(state: jax.Array, piece: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        transition, summary, is_included = piece
        return jnp.where(
            is_included, jnp.matmul(transition, state, precision="highest") + summary, state
        ), None

    is_included = jnp.arange(len(summaries), dtype=jnp.int32) < count
    first = jnp.where(is_included[0], summaries[0], 0)
    return jax.lax.scan(step, first, (transitions[1:-1], summaries[1:-1], is_included[1:-1]))[0]
