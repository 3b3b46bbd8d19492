"""The argument checks of `paged_attention` and `write_pages`."""

from typing import Any

import jax
import jax.numpy as jnp

from ..._core.arguments import as_array, as_counts, check_counts, shaped
from ..attention import checks as attention_checks
from .operands import OPERANDS

FLOAT8 = jnp.dtype(jnp.float8_e4m3fn)


def pages(name: str, x: Any) -> jax.Array:
    x = as_array(name, x)
    if x.ndim != 4 or 0 in x.shape:
        raise ValueError(f"{name} has shape {x.shape}; expected [pages, page size, heads, dim], all above 0")
    return x


def query_and_keys(query: jax.Array, key_pages: jax.Array) -> None:
    *_, kv_heads, dim = key_pages.shape
    if query.ndim != 3 or query.shape[2] != dim or query.shape[1] % kv_heads or not query.shape[1]:
        raise ValueError(
            f"query has shape {query.shape}; expected [tokens, heads, {dim}], with a multiple of the "
            f"{kv_heads} heads of key_pages"
        )
    if key_pages.dtype not in (query.dtype, FLOAT8):
        raise TypeError(
            f"key_pages has dtype {key_pages.dtype}; expected {query.dtype}, the dtype of query, or {FLOAT8}"
        )


def value_dim(dim: Any, key_pages: jax.Array, value_pages: jax.Array | None) -> int:
    if dim is not None:
        check_counts(value_dim=dim)
    if value_pages is None:
        if dim is None or dim > key_pages.shape[3]:
            raise ValueError(
                f"value_dim is {dim}; expected how many of the keys' {key_pages.shape[3]} channels are the "
                "values, since value_pages is None"
            )
        return int(dim)
    if value_pages.shape[:3] != key_pages.shape[:3]:
        raise ValueError(
            f"value_pages has shape {value_pages.shape}; expected it to start with {key_pages.shape[:3]}, "
            "as key_pages does"
        )
    if dim not in (None, value_pages.shape[3]):
        raise ValueError(f"value_dim is {dim}; expected None or {value_pages.shape[3]}, as in value_pages")
    return value_pages.shape[3]


def sequences(
    page_table: Any, lengths: Any, query_starts: Any, rows: str, tokens: int
) -> dict[str, jax.Array]:
    """The arrays that describe the sequences, by their rows' names. `rows` names the array of tokens."""
    table = as_counts("page_table", page_table)
    if table.ndim != 2:
        raise ValueError(f"page_table has shape {table.shape}; expected [sequences, most pages]")
    count, name = table.shape[0], "key_value_seq_lengths"
    found = {"page_table": table, "lengths": shaped(name, as_counts(name, lengths), {"n": count}, "n")}
    if query_starts is not None:
        starts = found["query_starts"] = as_counts("query_starts", query_starts)
        if starts.shape != (count + 1,):
            raise ValueError(f"query_starts has shape {starts.shape}; expected [N + 1] = {(count + 1,)}")
    elif tokens < count:
        raise ValueError(
            f"{rows} has {tokens} rows; expected one for each of {count} sequences, or query_starts"
        )
    return found


def for_each_head(name: str, x: Any, heads: int, dtype: jnp.dtype) -> jax.Array:
    """A scalar or float[heads], as the latter."""
    return jnp.broadcast_to(shaped(name, OPERANDS[name].convert(x, dtype), {"h": heads}, "", "h"), (heads,))


def window(size: Any) -> tuple[int | None, dict[str, jax.Array]]:
    """How far back a query sees, and the operand `window` if that is traced."""
    if isinstance(size, tuple | list) and any(isinstance(right, jax.core.Tracer) for right in size[1:]):
        raise TypeError("local_window_size has a traced right side; expected 0 or None: attention is causal")
    left, _, traced = attention_checks.window(size, is_causal=True)
    return left, {name: sides[0] for name, sides in traced.items()}
