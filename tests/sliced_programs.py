"""Programs in which XLA would like to hand a handler a pointer into a larger array.

Each is `program(implementation, *arrays)`, beside the shapes of its bfloat16 arrays.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

import jax_flashattn as jfa


def attention(implementation, x):
    return jfa.dot_product_attention(x, x, x, implementation=implementation)


def product(implementation, rows, weights):
    sizes = np.full(len(weights), len(rows) // len(weights), np.int32)
    return jfa.grouped_matmul(rows, weights, sizes, implementation=implementation)


def kda(implementation, x):
    g, beta = jnp.full(x.shape, -0.1, jnp.float32), jnp.full(x.shape[:3], 0.01, jnp.float32)
    return jfa.chunk_kda(x, x, x, g, beta, implementation=implementation)[0]


def products(implementation, rows, weights):
    return jfa.multi_matmul([rows], [weights], implementation=implementation)[0]


def loss(implementation, hidden):
    targets = np.arange(len(hidden), dtype=np.int32)
    table = np.cos(np.arange(200 * 64, dtype=np.float32)).reshape(200, 64) / 8
    return jfa.linear_cross_entropy(hidden, table, targets, implementation=implementation)


def rounded(implementation, x):
    return jfa.quantize(x, (1, 128), implementation=implementation).dequantize(x.dtype)


def paged(implementation, pages):
    table, lengths = np.arange(len(pages), dtype=np.int32)[None], np.int32([len(pages) * pages.shape[1]])
    return jfa.paged_attention(pages[0], pages, pages, table, lengths, implementation=implementation)


def query_gradient(implementation, x):
    def attend(query):
        return jfa.dot_product_attention(query, x, x, reproducible=True, implementation=implementation)

    return jax.vjp(attend, x)[1](x)[0]


def in_place(operator):
    return lambda implementation, x: x.at[1:].set(operator(implementation, x[1:]))


def in_place_in_a_loop(implementation, rows, weights):
    def replace(i, rows):
        out = product(implementation, jax.lax.dynamic_index_in_dim(rows, i, keepdims=False), weights)
        return jax.lax.dynamic_update_index_in_dim(rows, out, i, 0)

    return jax.lax.fori_loop(0, len(rows), replace, rows)


def misaligned(operator, start, shape, *other_shapes):
    """The last operand is cut from a flat array, as `ravel_pytree` does."""

    def program(implementation, *arrays):
        return operator(implementation, *arrays[:-1], arrays[-1][start:].reshape(shape))

    return program, [*other_shapes, (start + math.prod(shape),)]


PROGRAMS = {
    "attention in place": (in_place(attention), [(2, 8192, 8, 64)]),
    "its gradient in place": (in_place(query_gradient), [(2, 2048, 8, 64)]),
    "kda in place": (in_place(kda), [(2, 2048, 8, 64)]),
    "product in place": (in_place_in_a_loop, [(2, 8192, 2048), (4, 2048, 2048)]),
    "misaligned weights": misaligned(product, 3, (4, 64, 128), (256, 64)),
    "misaligned multi_matmul": misaligned(products, 3, (64, 128), (256, 64)),
    "misaligned attention": misaligned(attention, 5, (1, 128, 2, 64)),
    "misaligned kda": misaligned(kda, 1, (1, 128, 2, 64)),
    "misaligned quantize": misaligned(rounded, 3, (64, 256)),
    "misaligned pages": misaligned(paged, 3, (4, 16, 2, 64)),
    "misaligned loss": misaligned(loss, 3, (128, 64)),
}
