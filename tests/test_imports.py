"""Imports point one way: examples, models, Flax modules, _layers, _ops, _core."""

import ast
import importlib.util
import pathlib

import pytest

import jax_flashattn

PACKAGE = pathlib.Path(jax_flashattn.__file__).parent

# A folder may import only from itself and from lower levels. "" is the package's own __init__.py.
LEVELS = {"_core": 0, "_ops": 1, "_layers": 2, "": 3, "nnx": 4, "linen": 4, "models": 5}


def imports(path, package):
    """The dotted name of everything that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_allowed(package, name):
    _, folder, *inner = package.split(".")
    top, *rest = name.split(".")
    if top == "flax":
        return LEVELS[folder] > LEVELS[""]
    if top != "jax_flashattn":
        return top not in ("examples", "wikitext_lm") and not name.startswith("jax._src")
    target = rest[0] if rest and rest[0] in LEVELS else ""
    if folder == target == "_ops":  # Any operator may use `quantize`, and two build on the grouped GEMM.
        builds_on_it = inner[:1] in (["experts"], ["multi_matmul"])
        if inner[:1] == ["paged"] and rest[1:2] == ["attention"]:  # It shares attention's checks.
            return True
        return rest[1:2] in (inner[:1], ["quantize"]) or (builds_on_it and rest[1:2] == ["grouped_gemm"])
    return target == folder or LEVELS[target] < LEVELS[folder]


def test_the_package_imports_downwards():
    seen = []
    for path in PACKAGE.glob("*/**/*.py"):
        package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
        seen += [(path, package, name) for name in imports(path, package)]
    assert {package.split(".")[1] for _, package, _ in seen} == LEVELS.keys() - {""}
    assert [f"{path} imports {name}" for path, package, name in seen if not is_allowed(package, name)] == []


def test_the_examples_import_only_public_names():
    paths = (pathlib.Path(__file__).parents[1] / "examples").rglob("*.py")
    names = [name for path in paths for name in imports(path, path.parent.name)]
    ours = [name for name in names if name.startswith("jax_flashattn")]
    assert ours and [name for name in ours if "._" in name and not name.endswith("__")] == []


@pytest.mark.parametrize(
    ("package", "name"),
    [
        ("_core", "jax_flashattn._ops.kda.api"),
        ("_ops.kda", "jax_flashattn._ops.attention.api"),
        ("_ops.grouped_gemm", "jax_flashattn._ops.experts.api"),
        ("_layers", "jax_flashattn.grouped_matmul"),
        ("_layers", "flax.nnx"),
        ("nnx", "jax_flashattn.linen"),
        ("models", "wikitext_lm.train"),
    ],
)
def test_an_upward_or_sideways_import_is_caught(package, name):
    assert not is_allowed(f"jax_flashattn.{package}", name)
