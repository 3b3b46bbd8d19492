"""In programs compiled for an H100, no handler gets a pointer into a larger array."""

import functools

import jax
import jax.numpy as jnp
import pytest
from h100 import FREE, compile_for, h100_mesh, operations
from sliced_programs import PROGRAMS, attention, kda, product


def compiled_text(program, shapes):
    arrays = {str(i): jax.ShapeDtypeStruct(shape, jnp.bfloat16) for i, shape in enumerate(shapes)}
    function = functools.partial(program, "cutlass")
    return compile_for(h100_mesh(data=1), lambda arrays: function(*arrays.values()), arrays, {}).as_text()


def fused_with_handlers(text):
    """The operations that share a fusion with one of our custom calls. XLA runs such slices as pointers."""
    computations = [part for part in text.split("\n\n") if 'custom_call_target="jfa_' in part]
    assert computations
    fusions = [part for part in computations if f"calls={part.split()[0]}," in text]
    return operations("".join(fusions)).keys()


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_handler_is_fused_with_a_slice(name):
    assert not fused_with_handlers(compiled_text(*PROGRAMS[name]))


@pytest.mark.parametrize(
    ("operator", "shapes"),
    [(attention, [(2, 128, 2, 64)]), (product, [(512, 64), (4, 64, 128)]), (kda, [(2, 128, 2, 64)])],
)
def test_an_ordinary_call_copies_nothing(operator, shapes):
    lines = [line for line in compiled_text(operator, shapes).splitlines() if " = bf16[" in line]
    assert lines and not operations("".join(lines)).keys() - FREE


def scan_over_layers(implementation, rows, layers):
    return jax.lax.scan(lambda rows, weights: (product(implementation, rows, weights), None), rows, layers)[0]


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="earlier versions copy every slice")
def test_trusted_slices_are_read_in_place_but_never_written(monkeypatch):
    monkeypatch.setenv("JAX_FLASHATTN_ALIGNED_SLICES", "1")
    jax.clear_caches()
    try:
        assert "dynamic-slice" in fused_with_handlers(
            compiled_text(scan_over_layers, [(256, 64), (3, 4, 64, 64)])
        )
        for name in ("attention in place", "product in place"):
            assert "dynamic-update-slice" not in fused_with_handlers(compiled_text(*PROGRAMS[name]))
    finally:
        jax.clear_caches()
