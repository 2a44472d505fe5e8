import ast
from pathlib import Path

import numpy as np
import pytest

import jaxsl
from jaxsl.core.arrays import mean_loss

LAYERS = [
    "version",
    "compat",
    "core",
    "files",
    "solvers",
    "models",
    "models.linear",
    "models.generative",
    "sources",
    "fitters",
    "decision",
    "engine",
    "report",
    "studies.shared",
    "studies.fits",
    "studies.selection",
    "studies.variance",
    "studies.estimation",
    "studies",
    "api",
    "sklearn",
    "cli",
]
ROOT = Path(jaxsl.__file__).parent


def rank(parts):
    """Of a module's innermost layer. `jaxsl` itself gives the names of `api`."""
    return LAYERS.index(next((name for name in (".".join(parts[:2]), *parts[:1]) if name in LAYERS), "api"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (parts[1:] for parts in names if parts[0] == "jaxsl")


def test_a_folder_imports_only_those_above_it():
    files = [path for path in ROOT.rglob("*.py") if path.parent != ROOT or not path.name.startswith("__")]
    own = {path: rank(path.relative_to(ROOT).with_suffix("").parts) for path in files}
    assert len(files) > 50
    assert [(path.name, parts) for path in files for parts in imports(path) if rank(parts) > own[path]] == []


def test_the_tests_check_annotated_shapes():
    assert mean_loss(np.ones((2, 3)), np.ones((1, 3))).tolist() == [1, 1]
    with pytest.raises(TypeError, match="weights is not"):
        mean_loss(np.ones((3, 3)), np.ones((3, 1)))  # which would broadcast
