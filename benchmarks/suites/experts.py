"""A whole `MixtureOfExperts`, forward and backward, beside the same layer on Tokamax's products."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import tables
from contenders import (
    BOTH,
    KERNELS,
    OURS,
    Arrays,
    Contender,
    Problem,
    Programs,
    compare,
    machine,
    normal,
    size,
)
from timing import kernel_seconds
from workers import Steps

TOKENS, EXPERTS, TOP_K = size(8192, 16), size(64, 4), size(8, 2)
WIDTH, EXPERT_WIDTH = size(2048, 16), size(1024, 8)
TOKAMAX = {"On Tokamax's Triton kernel": "triton", "On Tokamax's Mosaic kernel": "mosaic"}


def make_layer() -> Any:
    from flax import nnx

    from jax_flashattn.nnx import MixtureOfExperts

    settings = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16, "implementation": KERNELS}
    return MixtureOfExperts(WIDTH, EXPERT_WIDTH, EXPERTS, TOP_K, **settings, rngs=nnx.Rngs(0))


def draw() -> Arrays:
    from flax import nnx

    cotangents = normal(0, TOKENS, WIDTH), jnp.float32(0.01)  # Of the output and of the balance loss.
    return cotangents, nnx.state(make_layer()), normal(1, TOKENS, WIDTH)


def on_tokamax(dense: Any, backend: str) -> Any:
    """A stand-in for a `GroupedDense`, with its weights."""
    import tokamax
    from absl import flags

    from jax_flashattn.nnx import GroupedDense

    flags.FLAGS.mark_as_parsed()  # Or Tokamax would read this script's flags as its own.

    class TokamaxDense(GroupedDense):
        def __init__(self) -> None:
            self.kernel, self.dtype, self.activation = dense.kernel, dense.dtype, dense.activation

        def __call__(self, x: jax.Array, group_sizes: jax.Array, **_: object) -> jax.Array:
            weights = jax.lax.collapse(self.kernel[...], 2)
            out = tokamax.ragged_dot(x, weights, group_sizes, implementation=backend)
            if self.activation is None:
                return out
            gate, value = jnp.split(out, 2, axis=-1)
            return jax.nn.silu(gate) * value

    return TokamaxDense()


def apply(backend: str | None, weights: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    from flax import nnx

    layer = nnx.merge(nnx.graphdef(nnx.eval_shape(make_layer)), weights)
    if backend:
        layer.up, layer.down = on_tokamax(layer.up, backend), on_tokamax(layer.down, backend)
    return layer(x)


PROBLEM = Problem(draw, 2)
OUR_LAYER = {OURS: Contender(functools.partial(apply, None))}
PEERS = {name: Contender(functools.partial(apply, backend), "tokamax") for name, backend in TOKAMAX.items()}


def profile() -> Steps:
    programs = Programs(PROBLEM, OUR_LAYER, [BOTH])
    yield None
    if reason := programs.absent[BOTH].get(OURS):
        raise RuntimeError(f"the layer {reason}")
    call = programs.calls(BOTH, programs.draw())[OURS]
    jax.block_until_ready(call())
    return {"kernels": dict(kernel_seconds(call).most_common()), "machine": machine()}


WORKERS = 1
CASES = {"layer": functools.partial(compare, PROBLEM, OUR_LAYER | PEERS, [BOTH]), "profile": profile}


def report(results: tables.Results) -> str:
    kernels = results.get("profile", {}).get("kernels", {})
    inside = sum(seconds for name, seconds in kernels.items() if "grouped_gemm_kernel" in name)
    share = f"{1 - inside / sum(kernels.values()):.0%}" if inside else tables.absence(results, "profile")
    names = [OURS, *PEERS]
    times = (tables.cell(".2f", tables.seconds(results, "layer", BOTH, name), scale=1e3) for name in names)
    return tables.table(
        [*names, "Our GPU time outside the grouped products"], [[*times, share]], text_columns=0
    )
