"""`grouped_matmul`: its contract and its checks."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ..._core import Arrays, Implementation, Operand, check_implementation
from ..._core.arguments import FLOAT_NAMES, FLOATS, as_array, as_counts, as_flag, as_floats, shaped
from ..._core.precision import accumulator_dtype, as_precision
from ..quantize.quantized import Quantized, as_quantized, is_quantized
from . import sharding
from .activations import GATED, Activation, check_activation
from .operands import BLOCK_SHAPES, EPILOGUE, Quantization, dtype_of


def grouped_matmul(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    *,
    bias: ArrayLike | None = None,
    c: ArrayLike | None = None,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    activation: Activation = None,
    transpose_rhs: bool = False,
    quantization: Quantization = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Multiplies consecutive groups of rows, each by a matrix of its own, as `jax.lax.ragged_dot` does.

    For the rows of group g, computed in float32 and rounded once:

        out = activation(alpha[g] * lhs @ rhs[g] + beta[g] * c + bias[g])

    Rows in no group are exactly 0. Gradients flow to `lhs`, `rhs`, `bias`, `c`, `alpha` and `beta`, in both
    modes and to any order, and are bit-identical from run to run.

    Args:
        lhs: [M, K]. It may be `Quantized` in blocks (1, 128), if `rhs` is too or `quantization` is set.
        rhs: [G, K, N], or [G, N, K] with `transpose_rhs`. If its dtype is not that of `lhs`, both are cast
            to the result's, unless 8 bits are used. It may be `Quantized` in blocks (1, 128, 128). A
            `Quantized` operand gets no gradient.
        group_sizes: int[G], read on the device. A negative size counts as 0, and groups are cut off at row M.
        precision: As for `jax.lax.dot`. The kernels' products of 16-bit operands are exact at any setting.
        preferred_element_type: The result's dtype; by default the operands', or that with the wider range.
            With `Quantized` weights it is that of `lhs`, and `Quantized` rows count as bfloat16.
        group_offset: If given, `rhs`, `bias`, `alpha` and `beta` hold only the G groups that start at this
            index of a longer `group_sizes`. It may be traced.
        out_sharding: The result's sharding on an Explicit mesh; by default its rows are split as those of
            `lhs`, and its columns as those of `rhs`.
        bias: [G, N] or [N].
        c: [M, N]. Where `beta` is 0, it reaches no result but the gradient of `beta`.
        alpha: A scalar or [G].
        beta: A scalar or [G]. It scales `c`, and does nothing without it.
        activation: "relu", "gelu" (the tanh form), "silu", or a gated one: "swiglu" is silu of the first
            half of the columns times the second half, and "geglu" the same with gelu. The kernels fuse all
            but "geglu".
        transpose_rhs: Whether `rhs` is [G, N, K].
        quantization: "fp8" quantises the operands that are not `Quantized` yet, in those blocks. Both
            gradients' products then run in 8 bits too, and each cast counts as the identity.
        implementation: "cutlass" for the kernels or an error, "xla" for the portable path, None for the
            kernels where they can serve.

    Returns:
        [M, N], or [M, N / 2] with a gated activation.
    """
    arguments = dict(locals())  # The epilogue's arrays are read from here by their rows in operands.py.
    check_implementation(implementation)
    check_activation(activation)
    transpose_rhs = as_flag("transpose_rhs", transpose_rhs)
    check_quantization(quantization)
    operands = as_factor("lhs", lhs, "lhs") | as_factor("rhs", rhs, "rhs")
    check_rows_and_weights(operands, "lhs", "rhs", quantization)
    lhs, rhs = operands["lhs"], operands["rhs"]
    num_groups, columns = _check_matrices(lhs, rhs, transpose_rhs)
    if activation in GATED and columns % 2:
        raise ValueError(
            f"rhs has {columns} output columns; expected an even number for activation={activation!r}"
        )
    out_dtype = _result_dtype(operands, preferred_element_type)
    if lhs.dtype != rhs.dtype and not quantization and "rhs_scale" not in operands:
        operands = {"lhs": lhs.astype(out_dtype), "rhs": rhs.astype(out_dtype)}

    operands |= group_operands(group_sizes, group_offset, num_groups)
    sizes = {"m": lhs.shape[0], "k": lhs.shape[1], "n": columns, "g": num_groups}
    is_unscaled = isinstance(alpha, int | float) and alpha == 1
    arguments |= {"alpha": None if is_unscaled else as_array("alpha", alpha), "beta": as_array("beta", beta)}
    for row in EPILOGUE:
        if arguments[row.name] is not None:
            operands[row.name] = _epilogue_operand(row, arguments[row.name], sizes, dtype_of(operands, "lhs"))
    if c is None:
        del operands["beta"]

    out = sharding.product(
        operands,
        activation=activation,
        out_dtype=out_dtype,
        precision=as_precision(precision),
        implementation=implementation,
        transpose_rhs=transpose_rhs,
        quantization=quantization,
    )
    return out if out_sharding is None else _reshard(out, out_sharding)


def _reshard(out: jax.Array, out_sharding: jax.NamedSharding | jax.P) -> jax.Array:
    if not isinstance(out_sharding, jax.NamedSharding | jax.P):
        raise TypeError(f"out_sharding is {out_sharding!r}; expected a PartitionSpec or a NamedSharding")
    try:
        return jax.sharding.reshard(out, out_sharding)
    except ValueError as error:
        raise ValueError(
            f"out_sharding is {out_sharding}; expected Explicit mesh axes that divide {out.shape}. {error}"
        ) from error


def common_dtype(*dtypes: jnp.dtype) -> jnp.dtype:
    """The widest in range. That is XLA's rule, not NumPy's: bfloat16 with float16 gives bfloat16."""
    return max(dtypes, key=lambda dtype: (jnp.finfo(dtype).maxexp, jnp.finfo(dtype).nmant))


def check_quantization(quantization: object) -> None:
    if quantization is not None and not (isinstance(quantization, str) and quantization == "fp8"):
        raise ValueError(f"quantization is {quantization!r}; expected None or 'fp8'")


def as_factor(name: str, x: Any, role: str) -> dict[str, jax.Array]:
    """The argument by its name, and its scales as <name>_scale. `role` is "lhs" or "rhs"."""
    if not is_quantized(x):
        return {name: as_floats(name, x)}
    checked = lax.stop_gradient(as_quantized(name, x, BLOCK_SHAPES[role]))
    return {name: checked.qvalue, f"{name}_scale": checked.scale}


def check_rows_and_weights(operands: Arrays, rows: str, weights: str, quantization: Quantization) -> None:
    if f"{rows}_scale" in operands and f"{weights}_scale" not in operands and not quantization:
        raise TypeError(
            f"{rows} is Quantized and {weights} is {operands[weights].dtype}; expected Quantized weights "
            "too, or quantization='fp8'"
        )


def _result_dtype(factors: Arrays, requested: DTypeLike | None) -> jnp.dtype:
    if requested is None:
        rows = dtype_of(factors, "lhs")
        return rows if "rhs_scale" in factors else common_dtype(rows, factors["rhs"].dtype)
    with contextlib.suppress(TypeError):
        if jnp.dtype(requested) in FLOATS:
            return jax.dtypes.canonicalize_dtype(requested)
    raise TypeError(f"preferred_element_type is {requested!r}; expected {FLOAT_NAMES}")


def _check_matrices(lhs: jax.Array, rhs: jax.Array, transpose_rhs: bool) -> tuple[int, int]:
    """Returns G and N."""
    if lhs.ndim != 2:
        raise ValueError(f"lhs has shape {lhs.shape}; expected [M, K]. Use jax.vmap for batch axes.")
    axes = "[G, N, K], as transpose_rhs is set," if transpose_rhs else "[G, K, N]"
    if rhs.ndim != 3 or rhs.shape[2 if transpose_rhs else 1] != lhs.shape[1]:
        raise ValueError(f"rhs has shape {rhs.shape}; expected {axes} with K = {lhs.shape[1]}, as in lhs")
    return rhs.shape[0], rhs.shape[1 if transpose_rhs else 2]


def group_operands(group_sizes: ArrayLike, offset: ArrayLike | None, num_groups: int) -> dict[str, jax.Array]:
    sizes = as_counts("group_sizes", group_sizes)
    if offset is None:
        return {"group_sizes": shaped("group_sizes", sizes, {"g": num_groups}, "g")}
    if sizes.ndim != 1 or len(sizes) < num_groups:
        raise ValueError(
            f"group_sizes has shape {sizes.shape}; expected one axis of at least G = {num_groups}"
        )
    if isinstance(offset, int | np.integer) and not 0 <= offset <= len(sizes) - num_groups:
        raise ValueError(
            f"group_offset is {offset}; expected 0 to {len(sizes) - num_groups}, "
            f"since rhs holds {num_groups} of the {len(sizes)} groups"
        )
    # jax.lax.ragged_dot takes its offset with shape [1].
    offset = shaped("group_offset", as_counts("group_offset", offset), {"1": 1}, "", "1")
    return {"group_sizes": sizes, "group_offset": offset.reshape(())}


def _epilogue_operand(row: Operand, x: ArrayLike, sizes: Mapping[str, int], dtype: DTypeLike) -> jax.Array:
    x = shaped(row.name, row.convert(x, dtype), sizes, row.axes, row.axes.removeprefix("g"))
    if x.ndim == len(row.axes):
        return x
    # Widened first, so that its gradient is summed over the groups before it is rounded.
    return jnp.broadcast_to(x.astype(accumulator_dtype(dtype)), (sizes["g"], *x.shape))
