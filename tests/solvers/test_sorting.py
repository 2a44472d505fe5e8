import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxsl.solvers.sorting import count_below, sort_columns


@pytest.mark.parametrize("n", [1, 2, 3, 16, 17, 1000])
def test_the_network_and_the_bisection_are_numpys(n, x64):
    values = np.random.default_rng(n).normal(size=(n, 50)).round(1)
    values[0, ::2] = np.inf
    ascending = jax.jit(sort_columns)(values)
    assert_array_equal(ascending, np.sort(values, axis=0))
    assert_array_equal(jax.jit(count_below)(ascending, values), (values[None] < values[:, None]).sum(axis=1))
