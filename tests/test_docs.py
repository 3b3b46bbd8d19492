"""The Python examples on these pages run, in order, as one script for each page."""

import pathlib
import re

import jax
import jax.numpy as jnp
import pytest

ROOT = pathlib.Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/grouped-matmul.md", "docs/models.md"])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # An example saves a model.
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    names = {}
    with jax.numpy_dtype_promotion("standard"):
        exec(compile("\n".join(examples), page, "exec"), names)
    arrays = {name: x for name, x in names.items() if isinstance(x, jax.Array)}
    assert arrays
    assert [name for name, x in arrays.items() if not jnp.isfinite(x).all()] == []
