"""Writes docs/api.md from the docstrings of the public names.

It reads the source and imports nothing, so the page is the same whichever Python and JAX are installed.
"""

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
PACKAGE = Path(__file__).parents[1] / "jax_flashattn"
SUBPACKAGES = ("", "nnx", "linen", "models")
WIDTH = 110

INTRODUCTION = """\
# API

Every public name. `python docs/write_api.py` makes this page from the docstrings, so edit those.

In shapes, B is the batch, T and S count queries and keys, H and Hkv are their heads, and D is a head's
dimension. A grouped GEMM has M rows in G groups, and matrices [K, N]."""


class Source:
    """One file of the package."""

    def __init__(self, module: Path) -> None:
        self.path = module / "__init__.py" if module.is_dir() else module.with_suffix(".py")
        self.text = self.path.read_text(encoding="utf-8")
        self.tree = ast.parse(self.text)

    def quote(self, node: ast.AST) -> str:
        """The node as it is written. `ast.unparse` may differ between Pythons."""
        return " ".join((ast.get_source_segment(self.text, node) or "").split())

    def find(self, name: str) -> tuple["Source", ast.stmt]:
        """The file and the statement that define `name`, through any relative imports."""
        for node in reversed(self.tree.body):  # The last definition counts, as with overloads.
            if isinstance(node, ast.ImportFrom) and node.level:
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        module = self.path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                        return Source(module).find(alias.name)
            elif defined_name(node) == name:
                return self, node
        raise LookupError(f"{self.path} does not define {name}.")


def defined_name(node: ast.stmt) -> str | None:
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return name
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return name
    return None


def assigned(node: ast.stmt) -> ast.expr:
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        return node.value
    raise TypeError(f"Line {node.lineno} is no assignment.")


def prose(node: ast.Module | ast.FunctionDef | ast.ClassDef) -> Iterator[str]:
    """A docstring as Markdown. A section such as `Args:` becomes a list, and the rest stays as it is."""
    for paragraph in filter(None, (ast.get_docstring(node) or "").split("\n\n")):
        title, _, body = paragraph.partition("\n")
        if title not in ("Args:", "Attributes:", "Raises:", "Returns:"):
            yield paragraph
        elif title == "Returns:":
            yield f"**Returns:** {textwrap.dedent(body)}"
        else:
            yield f"**{title}**"
            items = re.sub(r"(?m)^ {5,}", "  ", body)
            yield re.sub(r"(?m)^ {4}(.+?):", r"- `\1`:", items)


def signature(name: str, parameters: list[str]) -> str:
    line = f"{name}({', '.join(parameters)})"
    indent = " " * 4
    return textwrap.fill(line, WIDTH, initial_indent=indent, subsequent_indent=indent * 2)


def parameter(source: Source, name: str, default: ast.expr | None) -> str:
    """Annotations are left out, since many are private aliases. A private constant gives way to its value."""
    if isinstance(default, ast.Name) and default.id.startswith("_"):
        source, constant = source.find(default.id)
        default = assigned(constant)
    return f"{name}={source.quote(default)}" if default else name


def parameters(source: Source, function: ast.FunctionDef) -> list[str]:
    args = function.args

    def spell(names: list[ast.arg], defaults: Sequence[ast.expr | None]) -> list[str]:
        defaults = [*[None] * (len(names) - len(defaults)), *defaults]
        pairs = zip(names, defaults, strict=True)
        return [parameter(source, x.arg, default) for x, default in pairs if x.arg not in ("self", "cls")]

    return [
        *spell(args.posonlyargs + args.args, args.defaults),
        *([f"*{args.vararg.arg}"] if args.vararg else ["*"] if args.kwonlyargs else []),
        *spell(args.kwonlyargs, args.kw_defaults),
        *([f"**{args.kwarg.arg}"] if args.kwarg else []),
    ]


def config_row(name: str, value: ast.expr | None) -> str | None:
    match value:
        case ast.Call(ast.Name("field"), [default, ast.Constant(str(doc)), *_]):
            return f"| `{name}` | `{ast.literal_eval(default)}` | {doc} |"
    return None


def describe_class(name: str, source: Source, node: ast.ClassDef) -> Iterator[str]:
    methods = {item.name: item for item in node.body if isinstance(item, ast.FunctionDef)}
    fields = {source.quote(item.target): item.value for item in node.body if isinstance(item, ast.AnnAssign)}
    fields = {field: value for field, value in fields.items() if not field.startswith("_")}
    rows = list(filter(None, map(config_row, fields, fields.values())))
    if "__init__" in methods:
        yield signature(name, parameters(source, methods.pop("__init__")))
    elif fields and not rows:  # A dataclass, as every Linen module is.
        inherited = ["..."] if any(not source.quote(base).endswith(".Module") for base in node.bases) else []
        yield signature(name, inherited + [parameter(source, *field) for field in fields.items()])
    yield from prose(node)

    if rows:
        base = source.quote(node.bases[0])
        beside = f", beside those of [`{base}`](#models{base.lower()})" if base.endswith("Config") else ""
        yield f"It takes these fields by keyword{beside}:"
        yield "\n".join(["| Field | Default | Meaning |", "|---|---|---|", *rows])

    for method in methods.values():
        if not method.name.startswith("_") or (method.name.endswith("__") and ast.get_docstring(method)):
            yield f"#### `{name}.{method.name}`"
            if not any(source.quote(decorator).endswith("property") for decorator in method.decorator_list):
                yield signature(method.name, parameters(source, method))
            yield from prose(method)


def describe(name: str, source: Source, node: ast.stmt) -> Iterator[str]:
    yield f"### `{name}`"
    if isinstance(node, ast.FunctionDef):
        yield signature(name, parameters(source, node))
        yield from prose(node)
    elif isinstance(node, ast.ClassDef):
        yield from describe_class(name, source, node)
    else:
        if name != "__version__":  # The page would go stale with every release.
            yield f"    {name} = {source.quote(assigned(node))}"
        match source.tree.body[source.tree.body.index(node) + 1 :]:
            case [ast.Expr(ast.Constant(str(docstring))), *_]:
                yield " ".join(docstring.split())


def page() -> str:
    contents, sections = ["| Package | Names |", "|---|---|"], []
    for subpackage in SUBPACKAGES:
        source = Source(PACKAGE / subpackage)
        title = f"`{PACKAGE.name}.{subpackage}`" if subpackage else f"`{PACKAGE.name}`"
        names = ast.literal_eval(assigned(source.find("__all__")[1]))
        links = [f"[`{name}`](#{subpackage}{name.lower()})" for name in names]
        contents.append(f"| {title} | {', '.join(links)} |")
        sections += [f"## {title}", *prose(source.tree)]
        for name in names:
            sections += describe(f"{subpackage}.{name}" if subpackage else name, *source.find(name))
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
