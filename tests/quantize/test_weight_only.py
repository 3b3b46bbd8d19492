"""16-bit rows on 8-bit weights, in `grouped_matmul` and in `expert_mlp`'s decoding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quantize_cases as cases
import routing_cases
from fake_gpus import H100

import jax_flashattn as jfa

PRODUCTS = {
    "few rows": {"sizes": (1, 0, 3, 17, 0, 40, 2, 1), "k": 4240, "n": 144},
    "every height": {"sizes": (32, 33, 96, 128, 0, 300), "extras": "bias", "activation": "gelu"},
    "gate between blocks": {"extras": "alpha float32_c beta float32_bias", "activation": "swiglu"},
    "float32 result": {"preferred_element_type": jnp.float32, "extras": "c", "activation": "relu"},
    "padded": {"k": 130, "n": 2 * 75, "extras": "bias c", "activation": "swiglu"},
    "unfused": {"activation": "geglu"},
    "many tiles": {"sizes": (70,) * 40, "k": 144, "n": 1040},
    "no depth": {"k": 0, "extras": "bias"},
}


@pytest.mark.parametrize("transpose_rhs", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_products_are_rounded_once(kernels, dtype, transpose_rhs):
    cases.run_together(
        [cases.weight_only(dtype, **x, transpose_rhs=transpose_rhs) for x in PRODUCTS.values()]
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_weight_is_widened_exactly(kernels, dtype):
    codes = np.arange(256, dtype=np.uint8)
    codes[[127, 255]] = 0  # NaN
    weights = np.stack([np.roll(codes, i) for i in range(16)]).view(cases.E4M3)[None]
    rhs = jfa.Quantized(weights, np.ones((1, 1, 2), np.float32))
    out = jfa.grouped_matmul(np.eye(16, dtype=jnp.dtype(dtype)), rhs, [16], implementation=kernels)
    np.testing.assert_array_equal(np.asarray(out, np.float32), weights[0].astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
def test_decoding(implementation, activation):
    program = routing_cases.decode(
        "bfloat16", activation, implementation, width=1072, hidden=208, in_8_bits=True
    )
    cases.run_together([program])


@pytest.mark.slow
def test_decoding_has_the_gradient_of_the_dequantised_layer(implementation):
    _, arrays, _ = routing_cases.decode("bfloat16", tokens=3, width=144, hidden=48, in_8_bits=True)
    wide = {name: arrays[name].dequantize(jnp.bfloat16) for name in ("up", "down")}

    def gradient(arrays):
        def loss(x):
            return (
                jfa.expert_mlp(**arrays | {"x": x}, implementation=implementation).astype(jnp.float32).sum()
            )

        return jax.grad(loss)(arrays["x"]).astype(jnp.float32)

    actual, expected = (jax.jit(gradient)(x) for x in (arrays, arrays | wide))
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(("tokens", "kernel"), [(8, "experts_decode_8bit"), (4096, "weight_only")])
def test_no_number_of_tokens_dequantises_the_weights(pretend, tokens, kernel):
    def weights(rows, columns):
        scale = jax.ShapeDtypeStruct((16, rows // 128, columns // 128), jnp.float32)
        return jfa.Quantized(jax.ShapeDtypeStruct((16, rows, columns), cases.E4M3), scale)

    pretend(H100)
    x = jax.ShapeDtypeStruct((tokens, 512), jnp.bfloat16)
    routing = [jax.ShapeDtypeStruct((tokens, 2), dtype) for dtype in (jnp.int32, jnp.float32)]
    text = str(jfa.explain(jfa.expert_mlp, x, *routing, weights(512, 512), weights(256, 512)))
    assert kernel in text and "grouped_gemm" not in text
