"""Imports point down the layers only."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import jaxffn as ffn

PACKAGE = Path(ffn.__file__).parent
PLAIN = {"errors", "files", "text", "batch", "signals"}
SPEC = PLAIN | {"spec"}
CORE = SPEC | {"network", "training", "tables", "data", "workflows"}
EDGES = {"plots", "export", "sklearn"}
MAY_IMPORT = {
    **dict.fromkeys(("errors", "text", "batch", "signals"), frozenset()),
    "files": {"errors"},
    "spec": SPEC,
    "network": SPEC - {"files"},
    "training": SPEC - {"files"} | {"network"},
    "tables": SPEC,
    "data": SPEC | {"tables"},
    "workflows": CORE,
    "explain": CORE,
    **dict.fromkeys(EDGES, CORE | {"explain"}),
    "play": CORE | {"explain", "plots"},
    "cli": CORE | EDGES | {"explain", "play", ""},
}
MUST_NOT_IMPORT = {
    **dict.fromkeys(SPEC, frozenset({"jax", "optax", "numpy", "pyarrow"})),
    **dict.fromkeys(("network", "training"), frozenset({"pyarrow", "safetensors"})),
    "tables": {"jax", "optax"},
    "data": {"jax", "optax", "pyarrow"},
    **dict.fromkeys(
        ("workflows", "explain"), frozenset({"rich", "argparse", "matplotlib", "pyarrow"})
    ),
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", sorted(MAY_IMPORT))
def test_imports_point_down(layer):
    paths = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert paths
    for path in paths:
        for top, *below in imports(path):
            assert top not in MUST_NOT_IMPORT.get(layer, ()), f"{path} imports {top}"
            if top == "jaxffn":
                allowed = {*MAY_IMPORT[layer], layer, "__version__"}
                assert "".join(below[:1]) in allowed, f"{path} imports {'.'.join(below)}"


def test_no_files_import_each_other_in_a_circle():
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    needs = {
        name: {".".join(parts[:n]) for parts in imports(path) for n in (2, 3)} & paths.keys()
        for name, path in paths.items()
    }
    assert len(list(TopologicalSorter(needs).static_order())) == len(paths)


def test_every_part_has_a_layer_and_shadows_no_public_name():
    parts = {path.stem for path in PACKAGE.iterdir() if path.suffix in ("", ".py")}
    parts = {part for part in parts if not part.startswith("_")} - {"specs"}
    assert parts == set(MAY_IMPORT)
    assert not parts & set(ffn.__all__)


def test_every_public_name_resolves():
    assert [getattr(ffn, name).__name__ for name in ffn.__all__] == ffn.__all__
