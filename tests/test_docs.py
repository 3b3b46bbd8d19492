"""The manual is true: its examples run, its commands parse, its links lead somewhere, and api.md is current.

A page's `python` blocks run in order, as one script, in an empty folder and without the network.
"""

import dataclasses
import fnmatch
import functools
import os
import pathlib
import re
import runpy
import shlex
import socket
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flashattn as jfa

ROOT = pathlib.Path(__file__).parents[1]
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(str(x.relative_to(ROOT)) for x in ROOT.glob("docs/**/*.md"))]
FOLDERS = (".ci", "benchmarks", "cmake", "csrc", "docs", "examples", "jax_flashattn", "tests")
SOURCE_SUFFIXES = (".py", ".h", ".cc", ".cu", ".cuh", ".cmake", ".md", "CMakeLists.txt")

FENCE = re.compile(r"^ *```(\S*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\(([^)\s]+)\)")


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", read(page))


def blocks(page, language):
    """Each such block of the page, after enough blank lines to give its lines their numbers on the page."""
    text = read(page)
    return [
        "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        for block in FENCE.finditer(text)
        if block[1] == language
    ]


def snippets(page):
    """The page's inline code, and the lines of its shell blocks."""
    shell = "".join(blocks(page, "sh")).replace("\\\n", " ")
    return re.findall(r"`([^`]+)`", prose(page)) + shell.splitlines()


def pages_with_examples():
    """Building a Flax module compiles dozens of small programs, so pages that do are left to CI."""
    for page in PAGES:
        if examples := "".join(blocks(page, "python")):
            yield pytest.param(page, marks=[pytest.mark.slow] if "flax" in examples else [])


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_examples_run(page, tmp_path, monkeypatch):
    if "JAX_NUM_CPU_DEVICES=8" in read(page) and jax.device_count() != 8:
        pytest.skip("its examples are for 8 devices")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"It looks up {host}."))
    names = {"__name__": "__main__"}
    with jax.numpy_dtype_promotion("standard"):
        for example in blocks(page, "python"):
            exec(compile(example, ROOT / page, "exec"), names)
    for name, x in names.items():
        if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating) and not x.is_deleted():
            assert np.isfinite(np.asarray(x)).all(), name


def test_no_example_escapes_by_its_language():
    languages = {(page, language) for page in PAGES for language, _ in FENCE.findall(read(page))}
    assert {(page, x) for page, x in languages if x not in ("python", "sh", "cpp", "cmake", "text")} == set()


def commands(page):
    """The lines that give arguments to a script with a parser, but for those with a <placeholder>."""
    for snippet in snippets(page):
        if found := re.search(r"\bpython3? +([\w./]+\.py +[^<]*)$", snippet):
            words = shlex.split(re.split(r" (?:&&|[|>]) ", found[1])[0], comments=True)
            if len(words) > 1 and (words[1].startswith("--") or "argparse" in read(words[0])):
                yield shlex.join(words)


def test_commands_parse():
    documented = sorted({command for page in PAGES for command in commands(page)})
    assert documented
    wrong = ["examples/grouped_gemm.py --no_such_flag", "examples/train_moe_wikitext103.py --max_steps many"]
    search_path = filter(None, [str(ROOT / "examples"), os.environ.get("PYTHONPATH")])
    result = subprocess.run(
        [sys.executable, "tests/parse_commands.py", *documented, *wrong],
        cwd=ROOT,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(search_path)},
        capture_output=True,
        text=True,
    )
    assert re.findall(r"^refused: (.*)", result.stdout, re.MULTILINE) == wrong, result.stderr


def anchors(page):
    """The fragments that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    def exists(link):
        path, _, fragment = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        return target.exists() and (not fragment or target.suffix != ".md" or fragment in anchors(target))

    links = LINK.findall(re.sub(r"`[^`]+`", "", prose(page)))
    assert [link for link in links if not link.startswith("https://") and not exists(link)] == []


def test_the_readme_links_every_page():
    linked = {link.partition("#")[0] for link in LINK.findall(prose("README.md"))}
    assert set(PAGES) - linked == {"README.md"}


@functools.cache
def repository():
    paths = [*ROOT.iterdir(), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
    return [f"/{path.relative_to(ROOT)}" for path in paths]


@pytest.mark.parametrize("page", PAGES)
def test_paths_exist(page):
    """A path starts with one of our folders, or ends as a source file's does. <This> matches any name."""

    def is_path(word):
        return word.startswith(tuple(f"{folder}/" for folder in FOLDERS)) or word.endswith(SOURCE_SUFFIXES)

    def exists(path):
        return fnmatch.filter(repository(), "*/" + re.sub(r"<\w+>", "*", path.rstrip("/")))

    words = {word for snippet in snippets(page) for word in re.findall(r"[\w.*<>/-]+", snippet)}
    assert sorted(word for word in words if is_path(word) and not exists(word)) == []


def test_api_page_is_current():
    written = runpy.run_path(str(ROOT / "docs/write_api.py"))["page"]()
    assert read("docs/api.md") == written, "Run `python docs/write_api.py`."


def test_every_config_field_is_tabled_with_its_default():
    """A variant's own tables hold what it adds or changes, and those of its bases the rest."""
    from jax_flashattn.models import ModelConfig, variants

    english = dict(re.findall(r"^### `models\.(\w+)`\n(.*?)(?=^### |\Z)", read("docs/api.md"), re.M | re.S))
    for config in variants().values():
        bases = [base for base in config.__mro__ if issubclass(base, ModelConfig)]
        # The fields of a base that is no variant are on the Chinese page of its simplest variant.
        pages = {"ModelConfig": "gpt2", "RotaryConfig": "llama"}
        chinese = "".join(read(f"docs/{pages.get(base.__name__) or base.model_type}_zh.md") for base in bases)
        for field in dataclasses.fields(config):
            row = f"| `{field.name}` | `{field.default}` |"
            assert row in "".join(english[base.__name__] for base in bases)
            assert row in chinese


def test_the_custom_calls_are_listed():
    names = re.findall(r'"(jfa_\w+)"', read("docs/sharding.md"))
    assert sorted(names) == sorted(check.is_custom_call() for check in jfa.export_checks())
