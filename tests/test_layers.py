"""Imports point down the picture in docs/architecture.md, and the four families never import each other."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FAMILIES = ("envs", "shields", "agents", "evals")
LEVELS = {
    "maths": 0,
    "core": 1,
    **dict.fromkeys(("causal", "fairness", "privacy"), 1.5),
    **dict.fromkeys(FAMILIES, 2),
    "workflows": 3,
    "report": 4,
    "servers": 4,
}
LEVELS |= {"plugins": 5, "api": 5, "__init__": 6, "cli": 7, "__main__": 8}


def forbidden_imports(layer, source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{'.' * node.level}{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                top, _, rest = name.partition(".")
                other = rest.partition(".")[0]
                other = other if other in LEVELS else "__init__"
                if top in ("", *FAMILIES) or (top == "safegym" and other != layer and LEVELS[other] >= LEVELS[layer]):
                    yield name


def test_every_module_imports_downwards():
    paths = [path for folder in ("safegym", *FAMILIES) for path in (ROOT / folder).rglob("*.py")]
    assert len(paths) > 40
    for path in paths:
        parts = path.relative_to(ROOT).with_suffix("").parts
        layer = parts[1] if parts[0] == "safegym" else parts[0]
        assert not list(forbidden_imports(layer, path.read_text(encoding="utf-8"))), path


@pytest.mark.parametrize(
    ("layer", "line"),
    [
        ("shields", "from safegym.envs.point import kernel"),
        ("agents", "import safegym.shields.control"),
        ("core", "def late():\n    from safegym import workflows"),
        ("maths", "from safegym import make"),
        ("envs", "from ..shields import cbf"),
        ("workflows", "import agents"),
    ],
)
def test_a_planted_import_is_caught(layer, line):
    assert list(forbidden_imports(layer, line))
