"""One custom call by itself, on made-up operands, for `autotune` to time.

Arrays go in and out with their axes in memory order, so that the program holds nothing but the call.
"""

from collections.abc import Callable, Sequence
from itertools import zip_longest

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from .custom_call import Buffer, Call
from .explain import Use
from .extension import Plan
from .planner import Site
from .table import Arrays, DType

# Plans round differently. Their results may differ by this part of the largest, which is 8 ulps of bfloat16.
_TOLERANCE = 2**-5

Program = Callable[[Arrays], Arrays]


def make_samples(use: Use, call: Call) -> list[Arrays]:
    """One device's operands: random numbers, and the sizes and ids that the operator's `samples` puts in."""

    def draw(name: str, key: jax.Array) -> jax.Array:
        x = use.operands[name]
        shape = tuple(-(-size // count) for size, count in zip_longest(x.shape, use.site.shards, fillvalue=1))
        match use.operator.table[name].dtype:
            case DType.COUNT | DType.ID:
                return jnp.zeros(shape, x.dtype)
            case DType.BOOL:
                return jnp.ones(shape, x.dtype)
            case DType.RANDOM:
                return jax.random.bits(key, shape, x.dtype)
        return jax.random.uniform(key, shape, x.dtype, -1, 1)

    @jax.jit
    def make() -> list[Arrays]:
        samples = []

        def keep_operands(made: Call, operands: Arrays) -> dict[str, jax.Array]:
            if str(made) == str(call):
                samples.append(_to_memory_order(call.operands, operands))
            return made.blank_results()

        keys = jax.random.split(jax.random.key(0, impl="rbg"), len(use.operands))
        arrays = {name: draw(name, key) for name, key in zip(use.operands, keys, strict=True)}
        assert use.operator.kernel is not None
        for change in use.operator.samples(arrays, **use.params):
            use.operator.kernel({**arrays, **change}, launch=keep_operands, site=Site(), **use.params)
        return samples

    with jax.numpy_rank_promotion("allow"):
        return make()


def program(call: Call, plan: Plan, repeats: int) -> Program:
    words = -(-plan.workspace_bytes // (4 * np.prod(call.batch_shape, dtype=int)))
    workspace = ShapedArray((*call.batch_shape, words), jnp.int32)

    def run(operands: Arrays) -> Arrays:
        results = call.bind(_to_logical_order(call.operands, operands), workspace, plan.name, repeats)
        return _to_memory_order(call.results, results)

    return run


def make_comparison(use: Use, call: Call) -> Callable[[Arrays, Arrays], dict[str, jax.Array]]:
    """A function that says, for each result, whether two programs agree on it."""

    def comparable(results: Arrays) -> Arrays:
        return use.operator.comparable(_to_logical_order(call.results, results))

    return jax.jit(
        lambda results, expected: jax.tree.map(_is_close, comparable(results), comparable(expected))
    )


def _is_close(x: jax.Array, expected: jax.Array) -> jax.Array:
    x, expected = x.astype(jnp.float32), expected.astype(jnp.float32)
    largest = jnp.max(jnp.abs(expected), where=jnp.isfinite(expected), initial=0)
    return jnp.isclose(x, expected, rtol=0, atol=_TOLERANCE * largest, equal_nan=True).all()


def _to_memory_order(buffers: Sequence[Buffer], arrays: Arrays) -> Arrays:
    return {x.name: arrays[x.name].transpose(x.layout[::-1]) for x in buffers}


def _to_logical_order(buffers: Sequence[Buffer], arrays: Arrays) -> Arrays:
    return {x.name: arrays[x.name].transpose(np.argsort(x.layout[::-1]).tolist()) for x in buffers}
