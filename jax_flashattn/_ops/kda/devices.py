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
    summary = jax.lax.all_gather(portable.summary(inputs, **params), axis_name)
    incoming = _chain(summary["transition"], summary["final_state"], axis_name)
    return portable.forward({**inputs, "initial_state": inputs["initial_state"] + incoming}, **params)


def forward(inputs: Arrays, axis_name: Hashable, **params: Any) -> Arrays:
    """The same through the primitives. Its gradient takes a summary and one backward pass, not two passes."""
    summary = jax.lax.all_gather(primitives.summary(jax.lax.stop_gradient(inputs), **params), axis_name)
    incoming = _chain(summary["transition"], summary["final_state"], axis_name)
    inputs = {**inputs, "initial_state": inputs["initial_state"] + incoming}
    results = primitives.forward(inputs, **params)

    # So far `incoming` is a constant. In truth it moves as the earlier devices' final states do, chained by
    # the same M. Only the transpose of this second chain ever runs, and that is the chain of the gradients.
    moving = _chain(summary["transition"], jax.lax.all_gather(results["final_state"], axis_name), axis_name)
    static = tuple({**params, "tuning": current_tuning.value}.items())
    return _depend_on_state(static, results, moving, jax.lax.stop_gradient(inputs))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _depend_on_state(params: Any, results: Arrays, state: jax.Array, inputs: Arrays) -> Arrays:
    """The `results` of these `inputs`, as they are. `state` gets the gradient that an initial state would."""
    return results


def _with_state_gradient(params: Any, inputs: Arrays, cotangents: Arrays) -> tuple[Arrays, jax.Array, None]:
    arrays = {**inputs, **{f"d_{name}": x for name, x in cotangents.items()}}
    return cotangents, primitives.reverse_summary(arrays, **dict(params))["d_initial_state"], None


_depend_on_state.defvjp(lambda params, results, state, inputs: (results, inputs), _with_state_gradient)


def _chain(transitions: jax.Array, summaries: jax.Array, axis_name: Hashable) -> jax.Array:
    """What the devices before this one leave, from all devices' M and Z."""

    def step(state: jax.Array, piece: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        transition, summary, is_included = piece
        return jnp.where(
            is_included, jnp.matmul(transition, state, precision="highest") + summary, state
        ), None

    is_included = jnp.arange(len(summaries), dtype=jnp.int32) < jax.lax.axis_index(axis_name)
    first = jnp.where(is_included[0], summaries[0], 0)
    return jax.lax.scan(step, first, (transitions[1:-1], summaries[1:-1], is_included[1:-1]))[0]
