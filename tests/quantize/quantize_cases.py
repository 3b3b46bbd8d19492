"""Quantisation in NumPy, block by block, and programs for the kernels that make or read 8-bit weights."""

import grouped_reference
import jax
import jax.numpy as jnp
import numpy as np

import jax_flashattn as jfa
from jax_flashattn._ops.quantize.weights import quantize_weights

E4M3 = jnp.float8_e4m3fn


def reference(x, block_shape):
    """The values and the scales."""
    x = np.asarray(x).astype(np.float32)
    sizes = [size or n for size, n in zip(block_shape, x.shape, strict=True)]
    scale = np.zeros([-(-n // size) for size, n in zip(sizes, x.shape, strict=True)], np.float32)
    qvalue = np.zeros(x.shape, E4M3)
    for index in np.ndindex(scale.shape):
        block = tuple(slice(i * size, (i + 1) * size) for i, size in zip(index, sizes, strict=True))
        largest = np.abs(x[block][~np.isnan(x[block])]).max(initial=0)
        scale[index] = np.clip(largest * np.float32(1 / 448), 2.0**-116, np.finfo(np.float32).max / 448)
        qvalue[block] = np.clip(x[block] * (1 / scale[index]), -448, 448).astype(E4M3)
    return qvalue, scale


def draw(shape, dtype, seed=0):
    """Rows of very different size, with outliers, zeros, and the dtype's extremes."""
    rng, limits = np.random.default_rng(seed), jnp.finfo(dtype)
    x = rng.standard_normal(shape) * np.exp2(rng.integers(-12, 6, (*shape[:-1], 1)))
    x[rng.random(shape) < 0.002] *= 100
    rows = x.reshape(-1, shape[-1])
    for row, value in enumerate([0, -0.0, float(limits.tiny), float(limits.tiny) / 4]):
        rows[row % len(rows)] = value
    rows[-1, -1] = -float(limits.max)
    return x.astype(dtype)


def assert_same_bits(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        got, is_nan = np.asarray(got), np.isnan(wanted)
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(np.isnan(got), is_nan)
        np.testing.assert_array_equal(*(np.where(is_nan, 0, x.view(f"u{x.itemsize}")) for x in (got, wanted)))


def quantize(dtype, shape, block_shape, implementation="cutlass"):
    """A function, its arrays, and a check."""
    x = draw(shape, jnp.dtype(dtype))
    return (
        lambda x: jfa.quantize(x, block_shape, implementation=implementation),
        x,
        lambda actual: assert_same_bits((actual.qvalue, actual.scale), reference(x, block_shape)),
    )


def both_ways(dtype, shape=(2, 200, 268), implementation="cutlass"):
    x = draw(shape, jnp.dtype(dtype))
    qvalue, scale = reference(x, (1, 128, 128))
    expected = {"qvalue": qvalue, "qvalue_t": qvalue.swapaxes(1, 2), "scale": scale}
    return (
        lambda x: quantize_weights(x, straight=True, transposed=True, implementation=implementation),
        x,
        lambda actual: assert_same_bits(map(actual.get, expected), expected.values()),
    )


def uneven_weights(weights, seed=0):
    """`weights` [G, A, B] in 8 bits, with blocks of different size, and exactly what that stands for."""
    qvalue, scale = reference(weights, (1, 128, 128))
    scale *= np.random.default_rng(seed).uniform(0.2, 1.5, scale.shape).astype(np.float32)
    spread = scale.repeat(128, 1).repeat(128, 2)[:, : qvalue.shape[1], : qvalue.shape[2]]
    return jfa.Quantized(qvalue, scale), qvalue.astype(np.float64) * spread


def weight_only(dtype, sizes=(1, 0, 215, 63, 17, 90), k=272, n=416, implementation="cutlass", **options):
    """The products are exact, so the result is the float64 one, rounded once."""
    options.setdefault("rows", sum(sizes) + 5)
    operands, cotangent, options = grouped_reference.random_case(list(sizes), k, n, dtype=dtype, **options)
    quantized, exact = uneven_weights(operands["rhs"])
    settings = {name: options[name] for name in ("activation", "transpose_rhs") if name in options}
    expected = grouped_reference.reference(operands | {"rhs": exact}, cotangent, **settings)[0]["out"]

    def run(operands):
        with jax.default_matmul_precision("highest"):
            return jfa.grouped_matmul(**operands, **options, implementation=implementation)

    return (
        run,
        operands | {"rhs": quantized},
        lambda out: grouped_reference.assert_rounded_once(out, expected),
    )


def for_row(name, row):
    """A program that the row of this name and these columns serves."""
    if name.startswith("weight_only"):
        return weight_only(row["dtype"], extras="alpha bias c beta", activation="swiglu")
    if row["kind"] == "transposing":
        return both_ways(row["dtype"])
    if row["kind"] == "chunked":
        return quantize(row["dtype"], (2, 700, 3, 72), (1, None, 1, None))
    return quantize(row["dtype"], (3, 70, 200), (1, 16, 128))


def run_together(programs):
    functions, inputs, checks = zip(*programs, strict=True)
    run = jax.jit(lambda inputs: [function(x) for function, x in zip(functions, inputs, strict=True)])
    for check, actual in zip(checks, jax.device_get(run(inputs)), strict=True):
        check(actual)
