"""A serving loop compiled for H100s: it must neither copy its pages nor move data between devices."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from h100 import collectives, h100_mesh
from jax import P
from jax.sharding import AxisType
from meshes import no_warning

import jax_flashattn as jfa

STEPS, TOKENS, SEQUENCES, PAGES, PAGE_SIZE = 3, 256, 32, 16384, 64


def compile_loop(mesh, implementation, page_dtype, heads=(32, 8), dim=128, value_dim=None):
    def step(pages, inputs):
        query, new, table, lengths, starts = inputs
        scale = 0.5 if page_dtype != jnp.bfloat16 else None
        pages = [jfa.write_pages(x, new, table, lengths, query_starts=starts, scale=scale) for x in pages]
        options = {"key_scale": scale, "value_dim": value_dim, "implementation": implementation}
        keys, values = (*pages, None)[:2]
        return pages, jfa.paged_attention(query, keys, values, table, lengths, query_starts=starts, **options)

    def array(shape, dtype=jnp.int32, spec=()):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))

    by_heads = None, None, "x"
    pages = [array((PAGES, PAGE_SIZE, heads[1], dim), page_dtype, by_heads)] * (1 if value_dim else 2)
    inputs = [array((STEPS, TOKENS, count, dim), jnp.bfloat16, by_heads) for count in heads]
    inputs += [array((STEPS, *x)) for x in ((SEQUENCES, 512), (SEQUENCES,), (SEQUENCES + 1,))]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), no_warning():
        traced = jax.jit(lambda *x: jax.lax.scan(step, *x), donate_argnums=0).trace(pages, inputs)
        compiled = traced.lower(lowering_platforms=("cuda",)).compile()

    array_bytes = math.prod(pages[0].shape) * pages[0].dtype.itemsize // mesh.size
    memory, text = compiled.memory_analysis(), compiled.as_text()
    assert memory.alias_size_in_bytes == len(pages) * array_bytes
    assert memory.temp_size_in_bytes < array_bytes / 4
    assert not re.search(rf"\[[\d,]*\b{PAGES}\b[\d,]*\]\S* copy\(", text)
    assert ('"jfa_paged_attention"' in text) == (implementation == "cutlass")
    return compiled


@pytest.mark.slow
@pytest.mark.parametrize("page_dtype", [jnp.bfloat16, jnp.float8_e4m3fn])
@pytest.mark.parametrize("path", ["kernels", "portable"])
def test_donated_pages_are_not_copied(path, page_dtype):
    compile_loop(h100_mesh(x=1), "cutlass" if path == "kernels" else "xla", page_dtype)


@pytest.mark.slow
def test_nor_are_those_of_latent_attention():
    compile_loop(h100_mesh(x=1), "cutlass", jnp.bfloat16, (16, 1), 576, 512)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_sharded_heads_need_no_collective(axis_type):
    assert not collectives(compile_loop(h100_mesh(axis_type, x=4), "cutlass", jnp.bfloat16))
