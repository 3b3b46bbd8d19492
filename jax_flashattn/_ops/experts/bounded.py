"""The layer on a device that holds only some of the experts, in bounded memory and with no token dropped.

Any of the T · k choices may fall on this device, but even routing sends it only its share. So the rows get
a buffer somewhat larger than that share. When they overflow it, the device instead takes the tokens in
chunks, each too small to overflow. With a named activation neither branch has a collective, so every
device chooses for itself.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from ..._core import Arrays, Implementation, vary_together
from ..grouped_gemm.operands import Quantization
from . import layer
from .layer import ExpertActivation

_CAPACITY_FACTOR = 1.5
_LEAST_CAPACITY = 256  # Fewer rows cost less than the branch does, and their count varies the most.


def apply(
    operands: Arrays,
    experts: jax.Array,
    num_experts: int,
    activation: ExpertActivation,
    implementation: Implementation,
    quantization: Quantization = None,
) -> jax.Array:
    """`layer.apply`, where the tokens chose among `num_experts`, of which `operands` may hold fewer."""
    run = functools.partial(
        layer.apply, activation=activation, implementation=implementation, quantization=quantization
    )
    here = len(operands["up"])
    if here >= num_experts or jax.export.is_symbolic_dim(experts.size):
        return run(operands, experts)
    capacity = max(math.ceil(_CAPACITY_FACTOR * experts.size * here / num_experts), _LEAST_CAPACITY)
    if capacity >= experts.size:
        return run(operands, experts)

    # Checkpointed as a whole, or the chunks would be kept as a second copy of x, in both branches.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def in_chunks(operands: Arrays, experts: jax.Array) -> jax.Array:
        tokens, chunks = len(experts), -(-num_experts // here)

        def split(x: jax.Array, padding: int = 0) -> jax.Array:
            x = jnp.pad(x, [(0, -tokens % chunks), (0, 0)], constant_values=padding)
            return x.reshape(chunks, -1, x.shape[1])

        # Checkpointed too, since the pre-activations of all chunks together would be T · k rows.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def one_chunk(chunk: tuple[Arrays, jax.Array]) -> jax.Array:
            return run({**operands, **chunk[0]}, chunk[1])

        of_tokens = {name: split(x) for name, x in operands.items() if name in ("x", "x_scale", "weights")}
        out = lax.map(one_chunk, (of_tokens, split(experts, here)))
        return lax.collapse(out, 0, 2)[:tokens]

    # Cast out here, a shared operand's gradient is summed over the devices outside the branches.
    operands, experts = vary_together((dict(operands), experts))
    rows = (experts < here).sum()
    if callable(activation):
        # It may close over a shared array, whose gradient is summed over the devices inside the branch.
        rows = lax.pmax(rows, tuple(sorted(jax.typeof(rows).manual_axis_type.varying, key=str)))
    return lax.cond(rows <= capacity, functools.partial(run, capacity=capacity), in_chunks, operands, experts)
