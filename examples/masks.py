"""Builds block masks from rules, draws their blocks, and times attention under each beside no mask at all.

In a drawing, queries run down and keys across. ## is all visible, ++ is partly visible, and . is hidden.
"""

import argparse
import functools
import math
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flash_attention import median_seconds, positive

import jax_flashattn as jfa

Rule = Callable[..., jax.Array]

MOST_CELLS = 16  # along each side of a drawing
CHECKED_ROWS = 64


def rules(length: int) -> dict[str, Rule]:
    """Each takes the batch row b, the head h, the query i and the key j."""
    eighth, side = max(length // 8, 1), math.isqrt(length)
    documents = jnp.searchsorted(jnp.array([0.1, 0.45, 0.6]) * length, jnp.arange(length, dtype=jnp.float32))

    def neighbourhood(b: jax.Array, h: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        """The tokens are the pixels of a square image, and each sees the 15 x 15 around it."""
        return (abs(i // side - j // side) <= 7) & (abs(i % side - j % side) <= 7)

    return {
        "causal": lambda b, h, i, j: j <= i,
        "prefix": lambda b, h, i, j: (j <= i) | (j < eighth),
        "window": lambda b, h, i, j: (j <= i) & ((i - j < eighth) | (j < 4)),  # and the first four tokens
        "documents": lambda b, h, i, j: documents[i] == documents[j],
        "neighbourhood": neighbourhood,
    }


def parse_arguments() -> argparse.Namespace:
    length, heads = (8192, 16) if jax.default_backend() == "gpu" else (2048, 1)
    names = list(rules(1))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--masks", nargs="+", choices=names, default=names, help="default: all")
    add("--length", type=positive, default=length, help="tokens (default: %(default)s)")
    add("--heads", type=positive, default=heads, help="heads (default: %(default)s)")
    add("--dim", type=positive, default=128, help="the head dimension (default: %(default)s)")
    add("--implementation", choices=["cutlass", "xla"], help="default: the kernels where they can serve")
    return parser.parse_args()


def drawing(mask: jfa.BlockMask) -> str:
    """A cell is one block of 64 x 64 pairs, or a square of several if the mask is long."""
    cell = 64 * math.ceil(mask.query_length / (64 * MOST_CELLS))
    cells = math.ceil(mask.query_length / cell)

    @jax.jit
    def kinds(mask: jfa.BlockMask) -> jax.Array:
        dense = jnp.pad(mask.to_dense()[0, 0], (0, cells * cell - mask.query_length), "edge")
        squares = dense.reshape(cells, cell, cells, cell)
        return squares.any((1, 3)).astype(int) + squares.all((1, 3)).astype(int)

    rows = ("".join((". ", "++", "##")[kind] for kind in row) for row in kinds(mask).tolist())
    return "\n".join(f"  {row}".rstrip() for row in rows)


def error(out: jax.Array, inputs: list[jax.Array], rule: Rule) -> float:
    """Of some rows, relative to standard attention in float32 under the rule itself."""
    query, key, value = (x.astype(jnp.float32) for x in inputs)
    rows = jnp.linspace(0, len(query) - 1, CHECKED_ROWS, dtype=int)
    visible = rule(0, 0, rows[:, None], jnp.arange(len(key))[None])
    with jax.default_matmul_precision("highest"):
        exact = jax.nn.dot_product_attention(query[rows], key, value, mask=visible)
    return float(jnp.linalg.norm(out[rows].astype(jnp.float32) - exact) / jnp.linalg.norm(exact))


def main() -> None:
    arguments = parse_arguments()
    length, heads, dim = shape = arguments.length, arguments.heads, arguments.dim
    inputs = list(jax.random.normal(jax.random.key(0), (3, *shape)).astype(jnp.bfloat16))
    attend = jax.jit(functools.partial(jfa.dot_product_attention, implementation=arguments.implementation))
    try:
        on_kernels = "jfa_attention_forward" in attend.lower(*inputs).as_text()
    except ValueError as refusal:
        sys.exit(str(refusal))
    path = "the CUTLASS kernels" if on_kernels else "the portable path"
    print(f"Length {length}, {heads} heads of dimension {dim}, bfloat16, forward")
    print(f"Running on {jax.devices()[0].device_kind} through {path}\n")

    def seconds(mask: jfa.BlockMask | None) -> float:
        attend(*inputs, mask=mask).block_until_ready()  # compiles
        return median_seconds(lambda: attend(*inputs, mask=mask))

    unmasked = seconds(None)
    print(f"No mask: {unmasked * 1e3:.3f} ms")
    failed = False
    for name in arguments.masks:
        rule = rules(length)[name]
        mask = jfa.block_mask(rule, length, length)
        stored = sum(x.nbytes for x in jax.tree.leaves(mask))
        print(f"\n{name}: {float(mask.density):.1%} of blocks, stored in {stored / 2**10:.0f} KiB")
        print(drawing(mask))
        taken, off = seconds(mask), error(attend(*inputs, mask=mask), inputs, rule)
        passed = off <= float(jnp.finfo(jnp.bfloat16).eps) / 2
        failed |= not passed
        verdict = "passed" if passed else "FAILED"
        print(f"{taken * 1e3:.3f} ms, {taken / unmasked:.1%} of no mask's time. Error {off:.1e}: {verdict}")
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    main()
