"""Attention as an `attention_fn` of Flax's modules. Imports no Flax."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from .._core.precision import precision_scope
from .._ops.attention.api import AttentionImplementation, dot_product_attention
from .._ops.attention.block_mask import BlockMask
from .._ops.attention.operands import OPERANDS
from .._ops.attention.ring import ring_attention

# Flax's modules pass these whether or not their user set them.
_FLAX_KEYWORDS = (
    "attn_weights_value_einsum",
    "broadcast_dropout",
    "deterministic",
    "dropout_rate",
    "dropout_rng",
    "dtype",
    "force_fp32_for_softmax",
    "is_causal",
    "mask",
    "module",
    "precision",
    "qk_attn_weights_einsum",
)


# Linen passes only the names that it finds in this signature, so every one of them must be spelled out.
def flax_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | BlockMask | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    promote_dtype: Callable[..., Any] | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    implementation: AttentionImplementation = None,
    axis_name: Hashable | None = None,
    **options: Any,
) -> jax.Array:
    """An `attention_fn` for `flax.nnx.MultiHeadAttention` and `flax.linen.MultiHeadDotProductAttention`.

    It takes the arguments of Flax's own `dot_product_attention`. Bind options with `make_flax_attention`:
    Flax's keywords override those of a `functools.partial`, so that under NNX a partial with `is_causal=True`
    is not causal.

    One query with a float mask over several keys, and no `query_offset`, is a step of Flax's decoding. Flax
    does not say at which position, so `is_causal` is left to that mask, and a window, ALiBi or a relative
    bias raises.

    Args:
        query: [..., T, H, D].
        key: [..., S, Hkv, D].
        value: [..., S, Hkv, Dv].
        bias: Added to the logits. Broadcasts to [..., H, T, S].
        mask: Of any dtype, and visible where it is not 0. Broadcasts as `bias` does. Or a `BlockMask`.
        broadcast_dropout: Share one dropout pattern over batch and heads.
        dropout_rng: A JAX key, needed for dropout.
        dropout_rate: The share of probabilities to drop.
        deterministic: Turns dropout off.
        dtype: The dtype of the computation; by default that of the inputs together.
        precision: Of the portable path's products. Of a pair, the higher serves both operands.
        module: Must be None: the attention weights never exist, so they cannot be sown.
        is_causal: As for `dot_product_attention`.
        promote_dtype: Casts (query, key, value), as in NNX.
        force_fp32_for_softmax: Has no effect: the softmax is always in float32 or wider.
        einsum_dot_general: Must be None, since both products are fused.
        qk_attn_weights_einsum: Must be None too.
        attn_weights_value_einsum: Must be None too.
        implementation: As for `dot_product_attention`.
        axis_name: If given, `ring_attention` is called over this mesh axis instead.
        **options: Any other option of `dot_product_attention`, or of `ring_attention` with `axis_name`.

    Returns:
        The output, [..., T, H, Dv].
    """
    if module is not None:
        raise ValueError(
            "sow_weights is True; expected False, since flash attention never forms the attention weights. "
            "Use Flax's own attention_fn to inspect them."
        )
    hooks = {
        "einsum_dot_general": einsum_dot_general,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    for name, hook in hooks.items():
        if hook is not None:
            raise ValueError(f"{name} is {hook!r}; expected None, since flash attention fuses both products")
    if options.pop("input_positions", None) is not None:
        raise ValueError(
            "input_positions is given; expected None, since flax_attention applies no rotary positions. "
            "Use jax_flashattn.nnx.MultiHeadAttention, which hands them to its qk_transform."
        )
    if _is_decoding_step(query, key, mask) and options.get("query_offset") is None:
        _refuse_options_that_need_a_position(options)
        is_causal = False  # The mask already ends at the query.

    if promote_dtype is not None:
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
    else:
        dtype = jnp.result_type(query, key, value, float) if dtype is None else dtype
        query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))
    dropout_rate = 0.0 if deterministic else dropout_rate
    with precision_scope(precision):
        if axis_name is not None:
            if unsupported := given(bias=bias, mask=mask, dropout_rate=dropout_rate or None):
                raise ValueError(f"axis_name calls ring_attention, which lacks {', '.join(unsupported)}")
            options |= {"is_causal": is_causal, "implementation": implementation}
            return ring_attention(query, key, value, axis_name=axis_name, **options)
        return dot_product_attention(
            query,
            key,
            value,
            bias,
            boolean_mask(mask),
            is_causal=is_causal,
            implementation=implementation,
            dropout_rate=dropout_rate,
            dropout_rng=dropout_rng,
            broadcast_dropout=broadcast_dropout,
            **options,
        )


def make_flax_attention(**options: Any) -> Callable[..., jax.Array]:
    """An `attention_fn` whose options Flax's own keywords cannot override, for Flax's modules and ours.

    Args:
        **options: Those of `flax_attention`. A `mask` applies together with the one that the module passes;
            where there are two, a `BlockMask` is made dense.
    """
    known = {
        name
        for function in (flax_attention, dot_product_attention, ring_attention)
        for name in inspect.signature(function).parameters
    } - {"query", "key", "value", "options", "return_residual"}
    if unknown := options.keys() - known:
        raise TypeError(
            f"make_flax_attention got {', '.join(sorted(unknown))}; expected options among "
            f"{', '.join(sorted(known))}"
        )
    return FixedAttention(flax_attention, **options)


class FixedAttention(functools.partial):
    """A partial whose keywords win over the call's. Being one, it has the signature that Linen looks for."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> jax.Array:
        passed = inspect.signature(self.func).bind(*args, **kwargs).arguments
        passed |= passed.pop("options", {})
        return self.func(**merge_options(self.keywords, passed))


def merge_options(bound: dict[str, Any], passed: dict[str, Any]) -> dict[str, Any]:
    """The options of a call: those `bound` win over Flax's keywords, and both masks apply."""
    bound, passed = given(**bound), given(**passed)
    if twice := (bound.keys() & passed.keys()).difference(_FLAX_KEYWORDS):
        raise ValueError(
            f"{', '.join(sorted(twice))} is given; expected None, since make_flax_attention has fixed it"
        )
    # A module without dropout always says that it is deterministic, even in training.
    if bound.get("dropout_rate") and passed.get("dropout_rate") == 0 and "deterministic" not in bound:
        raise ValueError(
            f"dropout_rate is {bound['dropout_rate']} in attention_fn and 0 in the module; expected it in "
            "the module, which draws the keys and knows when to drop"
        )
    if "mask" in bound:
        bound["mask"] = _both_masks(boolean_mask(bound["mask"]), passed.get("mask"))
    return passed | bound


def given(**options: Any) -> dict[str, Any]:
    """The options that are not None."""
    return {name: x for name, x in options.items() if x is not None}


def boolean_mask(mask: jax.Array | BlockMask | None) -> jax.Array | BlockMask | None:
    return mask if mask is None or isinstance(mask, BlockMask) else jnp.asarray(mask).astype(jnp.bool_)


def _dense(mask: Any) -> jax.Array:
    if not isinstance(mask, BlockMask):
        return jnp.asarray(mask)
    if mask._overflowed is not None:  # An array of booleans cannot carry the NaN of an exceeded limit.
        raise ValueError(
            "mask is given both in attention_fn and in the call; expected one, since a BlockMask has "
            "max_partial_blocks. Put both conditions in its rule"
        )
    return mask.to_dense()


def _both_masks(bound: Any, passed: Any) -> jax.Array | BlockMask:
    """In the dtype of the mask that is `passed`, which `_is_decoding_step` reads."""
    if passed is None:
        return bound
    bound, passed = _dense(bound), _dense(passed)
    try:
        bound, passed = jnp.broadcast_arrays(bound, passed)
    except ValueError:
        raise ValueError(
            f"mask has shape {passed.shape}; expected one that broadcasts with that of the mask in "
            f"attention_fn, {bound.shape}"
        ) from None
    return lax.select(bound, passed, jnp.zeros_like(passed))


def _is_decoding_step(query: jax.Array, key: jax.Array, mask: jax.Array | BlockMask | None) -> bool:
    """Flax passes one query, the whole cache, and a float mask [..., 1, S] of the part that is filled."""
    if (
        mask is None
        or isinstance(mask, BlockMask)
        or not jnp.issubdtype(jnp.asarray(mask).dtype, jnp.floating)
    ):
        return False
    return jnp.shape(query)[-3:-2] == (1,) and jnp.shape(key)[-3:-2] != (1,)


def _refuse_options_that_need_a_position(options: dict[str, Any]) -> None:
    for name in (row.argument for row in OPERANDS.arguments if row.reads_position):
        if options.get(name) is not None:
            raise ValueError(
                f"{name} is given for one query under a float mask, as when Flax's own module decodes; "
                "expected query_offset too, since Flax does not pass the query's position. To decode, use "
                "the module in jax_flashattn.nnx or jax_flashattn.linen, which has the same parameters and "
                "cache."
            )
