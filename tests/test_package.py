"""The shape of the package: the direction of its imports, and its help."""

import ast
import graphlib
import inspect
import pydoc
from pathlib import Path

import pytest

import simplensq.admin
import simplensq.testing

PACKAGE = Path(simplensq.__file__).parent
LAYERS = [
    "_runtime",
    "_wire",
    "_net",
    "_http",
    "_discovery",
    "admin",
    "_producer",
    "_consumer",
    "_workers",
    "subscription",
    "client",
    "bus",
    "testing",
    "_cli",
]
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): (
        path.read_text(encoding="utf-8")
    )
    for path in PACKAGE.rglob("*.py")
}


def imports(tree):
    """Yield the modules that the code imports, also inside a function or for an annotation."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in SOURCES else node.module


def test_imports_point_one_way():
    graph = {name: set(imports(ast.parse(text))) & SOURCES.keys() for name, text in SOURCES.items()}
    graphlib.TopologicalSorter(graph).prepare()  # This raises an error that names any cycle.
    layers = {name: part for name in SOURCES if (part := [*name.split("."), ""][1]) in LAYERS}
    upward = [
        (name, imported)
        for name in layers
        for imported in graph[name] & layers.keys()
        if LAYERS.index(layers[imported]) > LAYERS.index(layers[name])
    ]
    assert upward == []


@pytest.mark.parametrize("package", [simplensq, simplensq.admin, simplensq.testing])
def test_help_describes_every_public_name(package):
    text = pydoc.render_doc(package, renderer=pydoc.plaintext)
    for name in set(package.__all__) - {"__version__"}:
        assert f"class {name}(" in text or f"    {name}(" in text
        public = getattr(package, name)
        members = inspect.getmembers(
            public, lambda each: inspect.isfunction(each) or type(each) is property
        )
        for member, each in [(name, public), *members]:
            assert member.startswith("_") or each.__doc__, f"{name}.{member} has no docstring"


def test_only_the_modules_that_the_manual_describes_look_public():
    public = {name for name in SOURCES if "._" not in name}
    assert {name.removeprefix("simplensq.") for name in public} == {
        "simplensq",
        *("admin", "bus", "testing", "testing.embedded"),
        *("backoff", "client", "dead_letters", "errors", "events", "message", "subscription"),
    }
