"""The bounds that the kernels are held to catch planted faults, even in an array's small entries."""

import jax.numpy as jnp
import numpy as np
import pytest
from element_bounds import mismatch
from kda_bounds import KERNELS
from kda_reference import INPUTS, RESULTS, draw, draw_cotangents, expect

# Each changes the inputs at one place, as a kernel with that fault would see them.
FAULTS = {
    "a token's write is 10% short": ("beta", np.s_[:, 64], 0.9),
    "a chunk's first decay is skipped": ("g", np.s_[:, 64], 0),
    "one channel's decay is 10% too steep": ("g", np.s_[..., 5], 1.1),
    "a key's last channel is dropped": ("k", np.s_[:, 64, :, -1], 0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_shows_in_the_results_and_in_every_gradient(fault):
    inputs, ids = draw(dtype=jnp.bfloat16, shape=(1, 70, 2, 64), value_dim=32)
    inputs[3] /= 4  # so that the first state still matters at the end
    cotangents = draw_cotangents(inputs)
    right = expect(inputs, ids, cotangents, KERNELS)
    name, place, factor = FAULTS[fault]
    inputs[INPUTS.index(name)][place] *= factor
    wrong = expect(inputs, ids, cotangents, KERNELS)
    assert [name for name in RESULTS + INPUTS if not mismatch(wrong[name].value, right[name])] == []


@pytest.mark.parametrize("case", ["random", "steep", "cliffs", "segments"])
def test_an_error_of_5_percent_shows_in_a_quiet_head(case):
    inputs, ids = draw(case, jnp.bfloat16)
    cotangents = draw_cotangents(inputs)
    for x in (inputs[2][:, :, 1], inputs[5][:, 1], cotangents[0][:, :, 1], cotangents[1][:, 1]):
        x /= 1024
    for name, expected in expect(inputs, ids, cotangents, KERNELS).items():
        wrong = expected.value.copy()
        wrong[np.s_[:, 1] if name.endswith("state") else np.s_[:, :, 1]] *= 1.05
        assert np.abs(wrong - expected.value).max() < 1e-3 * np.abs(expected.value).max()
        assert mismatch(wrong, expected), name
