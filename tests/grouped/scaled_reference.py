"""The 8-bit products in float64 NumPy, on operands that are rounded here, and cases with uneven values."""

import jax
import jax.numpy as jnp
import numpy as np
from grouped_reference import activate, pull_back, row_ranges

import jax_flashattn as jfa

ROWS, WEIGHTS = (1, 128), (1, 128, 128)


def quantize(x, block_shape):
    """In float32, as the package defines it."""
    x = np.asarray(x, np.float32)
    scale = np.abs(x)
    for axis, size in enumerate(block_shape):
        scale = (
            np.maximum.reduceat(scale, np.arange(0, x.shape[axis], size), axis) if x.shape[axis] else scale
        )
    scale = np.maximum(scale * np.float32(1 / 448), np.float32(2.0**-116))
    qvalue = np.clip(x * _spread(1 / scale, block_shape, x.shape), -448, 448).astype(jnp.float8_e4m3fn)
    return jfa.Quantized(qvalue, scale)


def _spread(scale, block_shape, shape):
    return scale[np.ix_(*(np.arange(n) // size for n, size in zip(shape, block_shape, strict=True)))]


def values(x, block_shape, quantizes=False):
    """What a product should multiply."""
    x = quantize(x, block_shape) if quantizes and not isinstance(x, jfa.Quantized) else x
    if isinstance(x, jfa.Quantized):
        return x.qvalue.astype(float) * _spread(x.scale, block_shape, x.shape)
    return np.asarray(x, float)


def wgrad(lhs, rhs):
    return values(lhs, (128, 1), True).T @ values(rhs, (128, 128), True)


def uneven(rng, shape, block_shape, spread, dtype):
    """Outliers of 30 times the size, in blocks whose sizes differ by up to 2^spread."""
    counts = [-(-n // size) for n, size in zip(shape, block_shape, strict=True)]
    sizes = _spread(2 ** rng.uniform(-spread / 2, spread / 2, counts), block_shape, shape)
    x = rng.standard_normal(shape) * np.where(rng.random(shape) < 0.003, 30, 1) * sizes
    return x.astype(jnp.dtype(dtype))


def assert_rows_close(actual, expected, name="", tolerance=5e-3):
    """In the norm of each row, so that a row of zeros must be exact."""
    actual = np.asarray(actual, float)
    assert actual.shape == expected.shape, name
    error, size = (np.linalg.norm(np.atleast_2d(x), axis=-1) for x in (actual - expected, expected))
    wrong = np.argwhere(~(error <= tolerance * size))
    worst = np.max(error / np.maximum(size, 1e-300), initial=0)
    assert not len(wrong), (
        f"{name}: {len(wrong)} of {size.size} rows, {wrong[0]} to {wrong[-1]}, up to {worst:.3g}"
    )


# The grouped product.


def product_case(
    sizes, k, n, *, rows=None, groups=None, dtype="bfloat16", quantized="", extras="", **options
):
    """Operands, a cotangent and options. `quantized` and `extras` list operands by name."""
    rng = np.random.default_rng(0)
    rows, groups = rows or sum(sizes), groups or len(sizes)
    matrix = (n, k) if options.get("transpose_rhs") else (k, n)
    # An activation or float16 leaves less room for sizes.
    spread = 2 if options.get("activation") or dtype == "float16" else 30
    lhs = uneven(rng, (rows, k), (1, max(k, 1)), spread, float) * uneven(rng, (rows, k), ROWS, 3, float).clip(
        -1, 1
    )
    rhs = uneven(rng, (groups, *matrix), WEIGHTS, 3, float) / max(k, 1) ** 0.5 / 4
    operands = {"lhs": lhs.astype(jnp.dtype(dtype)), "rhs": rhs.astype(jnp.dtype(dtype))}
    operands |= {
        name: quantize(operands[name], ROWS if name == "lhs" else WEIGHTS) for name in quantized.split()
    }
    operands["group_sizes"] = np.array(sizes, np.int32)
    for extra in extras.split():
        name = extra.removeprefix("float32_")
        shape = {"bias": (groups, n), "c": (rows, n)}.get(name, (groups,))
        is_wide = name != extra or len(shape) == 1
        operands[name] = rng.standard_normal(shape).astype(np.float32 if is_wide else jnp.dtype(dtype))
    width = n // 2 if options.get("activation") in ("swiglu", "geglu") else n
    return operands, uneven(rng, (rows, width), ROWS, 3, dtype), options


def _floats(operands):
    return {name: x for name, x in operands.items() if name in ("lhs", "rhs", "bias") and hasattr(x, "dtype")}


def differentiate(operands, cotangent, **options):
    with jax.default_matmul_precision("highest"):
        out, vjp = jax.vjp(
            lambda floats: jfa.grouped_matmul(**operands | floats, **options), _floats(operands)
        )
        return {"out": out, **vjp(cotangent.astype(out.dtype))[0]}


def product(operands, cotangent, activation=None, transpose_rhs=False, quantization=None, **_):
    """The output and the gradients of `differentiate`."""
    lhs, rhs = values(operands["lhs"], ROWS, quantization), values(operands["rhs"], WEIGHTS, quantization)
    rhs = rhs.swapaxes(1, 2) if transpose_rhs else rhs
    count, _, columns = rhs.shape
    alpha, beta = (operands.get(name, np.ones(count)) for name in ("alpha", "beta"))
    bias = np.asarray(operands.get("bias", np.zeros((count, columns))), float)
    c = np.asarray(operands.get("c", np.zeros((len(lhs), columns))), float)
    shapes = {"out": cotangent.shape, "lhs": lhs.shape, "rhs": rhs.shape, "bias": bias.shape}
    found = {name: np.zeros(shape) for name, shape in shapes.items()}
    offset = int(operands.get("group_offset", 0))
    for g, rows in enumerate(row_ranges(operands["group_sizes"], len(lhs), count, offset)):
        z = alpha[g] * lhs[rows] @ rhs[g] + beta[g] * c[rows] + bias[g]
        d_z = pull_back(activation, z, cotangent[rows].astype(float))
        found["out"][rows], found["bias"][g] = activate(activation, z), d_z.sum(0)
        found["lhs"][rows] = alpha[g] * values(d_z, ROWS, quantization) @ rhs[g].T
        x = values(operands["lhs"], ROWS)[rows]
        found["rhs"][g] = alpha[g] * (wgrad(d_z, x).T if transpose_rhs else wgrad(x, d_z))
    found["rhs"] = found["rhs"].swapaxes(1, 2) if transpose_rhs else found["rhs"]
    return {name: found[name] for name in ("out", *_floats(operands))}


def assert_product_matches(actual, operands, cotangent, options):
    expected = product(operands, cotangent, **options)
    assert actual.keys() == expected.keys()
    assert_rows_close(actual["out"], expected.pop("out"), "out")
    for name, gradient in expected.items():
        assert actual[name].dtype == operands[name].dtype
        if options.get("activation") or isinstance(operands["lhs"], jfa.Quantized):
            assert_close_after_a_cast(actual[name], gradient, name)
        else:
            assert_rows_close(actual[name], gradient, name)


def assert_close_after_a_cast(actual, expected, name):
    """A cast of rounded values rounds a few of them the other way. A cast too few or many is off by 2.6%."""
    assert_rows_close(np.ravel(actual), expected.ravel(), name, tolerance=0.02)


# The expert layer.


def layer_case(
    tokens, width, hidden, *, dtype="bfloat16", quantized="", biases=False, activation="swiglu", **options
):
    """Four experts, of which one is never chosen and one seldom. Some choices are of no expert."""
    rng, dtype = np.random.default_rng(1), jnp.dtype(dtype)
    columns = hidden * (2 if activation in ("swiglu", "geglu") else 1)
    operands = {
        "x": uneven(rng, (tokens, width), ROWS, 2, dtype),
        "experts": rng.choice([0, 2, 3, -1], (tokens, 2), p=[0.6, 0.05, 0.3, 0.05]).astype(np.int32),
        "weights": rng.uniform(0.2, 1, (tokens, 2)).astype(np.float32),
        "up": (uneven(rng, (4, width, columns), WEIGHTS, 2, float) / width**0.5 / 3).astype(dtype),
        "down": (uneven(rng, (4, hidden, width), WEIGHTS, 2, float) / hidden**0.5 / 3).astype(dtype),
    }
    operands |= {
        name: quantize(operands[name], ROWS if name == "x" else WEIGHTS) for name in quantized.split()
    }
    for name, size in (("up_bias", columns), ("down_bias", width)) if biases else ():
        operands[name] = (0.3 * rng.standard_normal((4, size))).astype(dtype)
    return operands, uneven(rng, (tokens, width), ROWS, 2, dtype), {"activation": activation, **options}


def _layer_floats(operands):
    return {name: x for name, x in operands.items() if name != "experts" and hasattr(x, "dtype")}


def differentiate_layer(operands, cotangent, **options):
    with jax.default_matmul_precision("highest"):
        out, vjp = jax.vjp(
            lambda floats: jfa.expert_mlp(**operands | floats, **options), _layer_floats(operands)
        )
        return {"out": out, **vjp(cotangent)[0]}


def layer(operands, cotangent, activation, quantization=None):
    def stored(x):
        return x.astype(cotangent.dtype).astype(float)

    def cast(x):
        return values(x, ROWS, quantization)

    x, x8 = values(operands["x"], ROWS), cast(operands["x"])
    up, down = (values(operands[name], WEIGHTS, quantization) for name in ("up", "down"))
    up_bias, down_bias = (
        np.asarray(operands.get(name, np.zeros(w.shape[::2])), float)
        for name, w in (("up_bias", up), ("down_bias", down))
    )
    like = {"out": x, "x": x, "weights": operands["weights"], "up": up, "down": down}
    found = {
        name: np.zeros(x.shape) for name, x in (like | {"up_bias": up_bias, "down_bias": down_bias}).items()
    }
    for e in range(len(up)):
        tokens, slots = np.nonzero(operands["experts"] == e)
        s, d_y = operands["weights"][tokens, slots, None], cotangent[tokens].astype(float)
        z = x8[tokens] @ up[e] + up_bias[e]
        np.add.at(found["out"], tokens, s * (cast(stored(activate(activation, z))) @ down[e] + down_bias[e]))

        u, hidden = stored(cast(d_y) @ down[e].T), activate(activation, stored(z))
        d_z = stored(pull_back(activation, stored(z), s * u))
        np.add.at(found["x"], tokens, cast(d_z) @ up[e].T)
        found["weights"][tokens, slots] = (u * hidden).sum(1) + d_y @ down_bias[e]
        found["up"][e], found["up_bias"][e] = wgrad(x[tokens], d_z), d_z.sum(0)
        found["down"][e], found["down_bias"][e] = wgrad(stored(s * hidden), d_y), (s * d_y).sum(0)
    return {name: found[name] for name in ("out", *_layer_floats(operands))}


def assert_layer_matches(actual, operands, cotangent, options):
    expected = layer(operands, cotangent, **options)
    assert actual.keys() == expected.keys() and actual["out"].dtype == cotangent.dtype
    for name, x in expected.items():
        assert_close_after_a_cast(actual[name], x, name)
        assert not np.asarray(actual[name])[x == 0].any() or options["activation"] == "relu", name
