"""The Python examples in the manual run, in order, as one script for each page."""

import pathlib
import re

import jax
import pytest

DOCS = pathlib.Path(__file__).parents[2] / "docs"


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["attention.md", "flax.md", "internals/how-it-works.md", "kda.md", "sharding.md"]
)
def test_examples_run(page):
    if page == "sharding.md" and jax.device_count() != 8:
        pytest.skip("its examples are for 8 devices")
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert examples
    with jax.numpy_dtype_promotion("standard"):
        exec(compile("\n".join(examples), page, "exec"), {})
