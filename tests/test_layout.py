import ast
from pathlib import Path

import jaxsl

LAYERS = [
    "version",
    "core",
    "solvers",
    "models",
    "sources",
    "decision",
    "engine",
    "report",
    "studies",
    "api",
    "sklearn",
    "cli",
]
ROOT = Path(jaxsl.__file__).parent


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for parts in ((prefix + alias.name).split(".") for alias in node.names):
                if parts[0] == "jaxsl":
                    yield parts[1] if len(parts) > 1 and parts[1] in LAYERS else "api"


def test_a_folder_imports_only_those_above_it():
    files = [path for path in ROOT.rglob("*.py") if path.parent != ROOT or not path.name.startswith("__")]
    rank = {path: LAYERS.index(path.relative_to(ROOT).parts[0].removesuffix(".py")) for path in files}
    upward = [
        (path.name, layer) for path in files for layer in imported_layers(path) if LAYERS.index(layer) > rank[path]
    ]
    assert len(files) > 50
    assert upward == []
