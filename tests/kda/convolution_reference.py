"""The layer's convolution and its gradients in float64 NumPy."""

import functools

import jax
import numpy as np
from element_bounds import Expected, assert_within_bounds, rounding

from jax_flashattn._ops.kda.convolution import convolve


def draw(dtype, shape, taps=4):
    """x, the kernel, the positions and the cotangent. Segments are 1 to 40 tokens long."""
    rng = np.random.default_rng(0)
    x, d_out = rng.normal(size=(2, *shape)).astype(dtype)
    index = np.arange(shape[1], dtype=np.int32)
    starts = np.maximum.accumulate(np.where(rng.random(shape[:2]) < 0.1, index, 0), 1)
    return x, rng.normal(0, 0.5, (taps, *shape[2:])).astype(np.float32), index - starts, d_out


@functools.partial(jax.jit, static_argnames=("normalises", "implementation"))
def with_gradients(x, kernel, positions, d_out, **options):
    out, pull_back = jax.vjp(lambda x, kernel: convolve(x, None, kernel, positions, **options), x, kernel)
    return dict(zip(("out", "x", "kernel"), (out, *pull_back(d_out)), strict=True))


def assert_matches(actual, x, kernel, positions, d_out, normalises):
    dtype, ages = x.dtype, range(len(kernel))
    x, kernel, d = (np.float64(a) for a in (x, kernel[::-1], d_out))
    reaches = [(positions >= age)[..., None, None] for age in ages]
    earlier = [np.roll(x, age, 1) * reaches[age] for age in ages]
    y = sum(earlier[age] * kernel[age] for age in ages)
    gate = 1 / (1 + np.exp(-y))
    out = y * gate
    if normalises:
        norm = np.sqrt((out**2).sum(-1, keepdims=True) + 1e-6)
        out = out / norm
        d = (d - out * (out * d).sum(-1, keepdims=True)) / norm
    d *= gate * (1 + y * (1 - gate))
    d_x = sum(np.roll(d * reaches[age] * kernel[age], -age, 1) for age in ages)
    d_kernel = np.stack([(d * earlier[age]).sum((0, 1)) for age in ages])[::-1]

    def expected(value, dtype):
        """One rounding of the result. All else is float32."""
        return Expected(value, rounding(value, dtype) + 2e-5 * (np.abs(value) + value.std()))

    assert_within_bounds(
        actual,
        {"out": expected(out, dtype), "x": expected(d_x, dtype), "kernel": expected(d_kernel, "float32")},
    )
