"""A CPU and a GPU grow trees in different ways."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxsl as sl
from jaxsl.learners.tree.by_level import grow_by_level
from jaxsl.learners.tree.by_node import grow_by_node
from jaxsl.learners.tree.problem import prepare
from tests.fast_and_plain import awkward_table


def problem(shape, n_classes=None, max_features=None, depth=99, leaf=1):
    x, y, weights = awkward_table(*shape)
    targets = np.eye(n_classes)[y.round().astype(int) % n_classes] if n_classes else y.round()[:, None]
    order = sl.Tree(max_features=max_features)._draw_order(jax.random.key(0), *shape)
    return prepare(x, targets, jax.numpy.asarray(weights, float), order, depth, leaf)


@pytest.mark.parametrize(
    "options",
    [
        {"shape": (150, 6), "max_features": 1},
        pytest.param({"shape": (150, 6)}, marks=pytest.mark.slow),
        pytest.param({"shape": (40, 45), "n_classes": 3}, marks=pytest.mark.slow),
        pytest.param({"shape": (90, 70), "max_features": 30, "depth": 4, "leaf": 5}, marks=pytest.mark.slow),
    ],
)
def test_both_ways_grow_the_same_tree_on_an_awkward_table(options, x64):
    by_node, by_level = (jax.jit(grow)(problem(**options)) for grow in (grow_by_node, grow_by_level))
    splits = np.asarray(by_node.splits[:-1, 1] > 0)  # the last place is spare
    assert splits.sum() > 3
    assert_array_equal(by_node.splits[:-1, 1], by_level.splits[:-1, 1])
    assert_array_equal(by_node.splits[:-1][splits], by_level.splits[:-1][splits])
    assert_allclose(by_node.means[: 2 * splits.sum() + 1], by_level.means[: 2 * splits.sum() + 1], atol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("max_features", [None, 10])
def test_a_cpu_grows_a_tree_in_one_kernel(max_features, x64):
    """Otherwise the answer would be the same, and a hundred times slower."""
    text = jax.jit(grow_by_node).lower(problem((2000, 30), max_features=max_features)).compile().as_text()
    entry = text[text.index("\nENTRY") :]
    assert re.search(r' call\(.*xla_cpu_small_call="true"', entry) and " while(" not in entry
